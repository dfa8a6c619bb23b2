// From a recording to a profile with names.
#pragma once

#include "profile/profile.h"
#include "profile/sources.h"

// Borrows the first three, which are the caller's to set. The rest starts zeroed.
struct symbolizer {
  struct client *client;
  const struct recording *recording;
  const struct symbol_options *options;
  bool has_ended;          // the capture, so each perf map is read once more, whole
  struct source **sources; // as the recording's modules
  size_t source_count, source_capacity;
};

struct symbol_totals {
  uint64_t frames, unnamed_frames; // over all samples
  uint64_t unnamed_jit_frames;     // among those, in code with no perf map
};

void symbolizer_free(struct symbolizer *symbolizer);

// Gets the names of the modules that are new since the last call. Doing this during a capture
// lets the names outlast the connection.
void symbolizer_open_sources(struct symbolizer *symbolizer);
// Also catches up with perf maps and kernel modules.
void symbolizer_refresh_sources(struct symbolizer *symbolizer);

// NULL when out of memory.
struct profile *symbolizer_build(struct symbolizer *symbolizer, const sonde_ProfileStarted *started,
                                 struct symbol_totals *totals);
