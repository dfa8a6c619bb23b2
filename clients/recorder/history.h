// A window of a recorder's history, as a named profile.
#pragma once

#include "lib/client.h"
#include "profile/profile.h"
#include "proto/recorder.pb.h"
#include "symbols/module_names.h"

struct history_request {
  sonde_RecorderDump window;
  struct symbol_options symbols;
  enum profile_times times;
};

struct history {
  struct profile *profile;     // with its title and quality line; it may have no samples
  sonde_RecorderWindow window; // as the agent understood it, and never ending after now
  uint64_t covered_ns;         // how much of it the recorder was sampling
  struct buffer statistics;    // the quality line as JSON
  struct buffer warnings;      // of gaps, damage and missing names: a sentence on each line
};

// Windows that meet share no sample and miss none. -ENOENT if there is no such recorder. The
// agent holds the files that names came from until the connection closes. `history` starts zeroed,
// and must be freed whatever the result.
int history_fetch(struct client *client, const struct history_request *request,
                  struct history *history, struct error *error);
void history_free(struct history *history);
