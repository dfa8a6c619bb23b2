// Sends a recorder's history window by window, oldest first. The history is the only queue: during
// an outage one window is held here, and the rest wait in the agent.
#pragma once

#include "bridges/http/ingest.h"
#include "symbols/module_names.h"

struct pusher_options {
  const char *address, *token_file; // the agent's
  const char *recorder_id;          // "" for the only one, or else the one called "default"
  const char *state_folder, *tenant;
  struct symbol_options symbols;
  uint64_t interval_s, catch_up_s;
  bool is_once;
};

// Runs until a signal, or with `is_once` until what was recorded so far is settled. It logs what
// it drops, and its totals at the end. Returns whether all went well.
bool pusher_run(const struct pusher_options *options, struct ingest *ingest);
