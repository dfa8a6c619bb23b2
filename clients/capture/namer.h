// From a recording to a profile with names.
#pragma once

#include "capture/sources.h"
#include "formats/profile.h"

// Borrows the first three, which are the caller's to set. The rest starts zeroed.
struct namer {
  struct client *client;
  const struct recording *recording;
  const struct naming_options *options;
  bool has_ended;          // the capture, so each perf map is read once more, whole
  struct source **sources; // as the recording's modules
  size_t source_count, source_capacity;
};

struct naming_totals {
  uint64_t frames, unnamed_frames; // over all samples
  uint64_t unnamed_jit_frames;     // among those, in code with no perf map
};

void namer_free(struct namer *namer);

// Gets the names of the modules that are new since the last call. Doing this during a capture
// lets the names outlast the connection.
void namer_open_sources(struct namer *namer);
// Also catches up with perf maps and kernel modules.
void namer_refresh_sources(struct namer *namer);

// NULL when out of memory.
struct profile *namer_build(struct namer *namer, const sonde_ProfileStarted *started,
                            struct naming_totals *totals);
