// From an aggregate to a profile with names.
#pragma once

#include "profile/aggregate.h"
#include "profile/profile.h"
#include "profile/sources.h"
#include "symbols/overloads.h"

// Borrows the first three, which are the caller's to set. The rest starts zeroed.
struct symbolizer {
  struct client *client;
  const struct profile_decoder *decoder;
  const struct symbol_options *options;
  bool has_ended;          // the capture, so each perf map is read once more, whole
  struct source **sources; // as the decoder's modules
  size_t source_count, source_capacity;
  struct overloads overloads; // of all builds, so that a name that has grown stays so
};

struct symbol_totals {
  uint64_t frames, unnamed_frames; // over all samples
  uint64_t unnamed_jit_frames;     // among those, in code with no perf map
  uint64_t folded_samples;         // whose stacks have PROFILE_RARE_NAME
};

void symbolizer_free(struct symbolizer *symbolizer);

// Gets the names of the modules that are new since the last call. Doing this during a capture
// lets the names outlast the connection.
void symbolizer_open_sources(struct symbolizer *symbolizer);
// Also catches up with perf maps and kernel modules.
void symbolizer_refresh_sources(struct symbolizer *symbolizer);

// The stream goes on while names are fetched, so `samples` must be of one that has ended, or come
// from aggregate_take. Sets the profile's info, but for its title, quality line and duration. NULL
// when out of memory.
struct profile *symbolizer_build(struct symbolizer *symbolizer, const struct aggregate *samples,
                                 const sonde_ProfileStarted *started, struct symbol_totals *totals);

// Adds the location that has these names from source_name.
uint32_t symbolizer_add_location(struct profile *profile, uint32_t mapping, uint64_t address,
                                 const struct frame_name *names, size_t count);
