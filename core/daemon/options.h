// The agent's command line.
#pragma once

#include "proto/address.h"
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
};

enum {
  OPTIONS_RUN = -1
};

// Returns OPTIONS_RUN, or an exit status after printing the help, the version or a complaint.
int options_parse(int argc, char **argv, struct agent_options *options);
