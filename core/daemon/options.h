// The agent's command line.
#pragma once

#include "proto/address.h"
#include "proto/recorder.pb.h"
#include <sys/types.h>

struct agent_options {
  bool stdio, verbose, allow_plaintext, has_group;
  struct address addresses[LIMIT_LISTENERS];
  size_t address_count;
  const char *modules[LIMIT_SERVICES];
  size_t module_count;
  uint32_t rights; // of a listener's sessions
  gid_t group;
  char token[LIMIT_TOKEN_BYTES + 1];
  // Each of these is 0 or NULL unless it was given.
  uint32_t cpu_budget_ppm;
  uint64_t memory_budget_bytes;
  const char *state_folder;
  uint64_t state_bytes;
  sonde_RecorderStart *recorders; // to start with the agent
  size_t recorder_count;
};

enum {
  OPTIONS_RUN = -1
};

// Returns OPTIONS_RUN, or an exit status after printing the help, the version or a complaint.
int options_parse(int argc, char **argv, struct agent_options *options);
