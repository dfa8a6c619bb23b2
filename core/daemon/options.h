// What the agent was told to do, by its command line and its configuration file.
#pragma once

#include "proto/address.h"
#include "proto/recorder.pb.h"
#include "proto/request_limits.h"
#include "session/registry.h"
#include <sys/types.h>

// Limit: addresses, and likewise inherited sockets. Past it: the agent does not start.
#define LIMIT_LISTENERS 16U

// The built-in backends that can be left out.
enum backend_id {
  BACKEND_LAUNCHER,
  BACKEND_SAMPLER,
  BACKEND_INTERRUPTER,
  BACKEND_PERFTOOL,
  BACKEND_TRACE,
  BACKEND_GATOR,
  BACKEND_DEBUG,
  BACKEND_JIT,
  BACKEND_RECORDER,
  BACKEND_PROBE,
  BACKEND_COUNT,
};

// Lines of the configuration file; 0 for what came from the command line.
struct option_lines {
  unsigned addresses[LIMIT_LISTENERS], modules[LIMIT_SERVICES], recorders[LIMIT_RECORDERS];
  unsigned token_file, state_folder, state_bytes;
};

struct agent_options {
  bool stdio, verbose, allow_plaintext, has_group;
  struct address addresses[LIMIT_LISTENERS];
  size_t address_count;
  const char *modules[LIMIT_SERVICES];
  size_t module_count;
  uint32_t rights;            // of a listener's sessions
  uint32_t disabled_backends; // a bit for each backend_id
  gid_t group;
  const char *token_file;
  char token[LIMIT_TOKEN_BYTES + 1];
  // Each of these is 0 or NULL unless it was given.
  uint32_t cpu_budget_ppm;
  uint64_t memory_budget_bytes;
  const char *state_folder;
  uint64_t state_bytes;
  sonde_RecorderStart *recorders; // to start with the agent
  size_t recorder_count;

  struct option_lines lines;
  char **texts; // that the fields above point into
  size_t text_count, text_capacity;
};

enum {
  OPTIONS_RUN = -1
};

struct handover;

// Returns OPTIONS_RUN, or an exit status after printing the help, the version, the outcome of
// --check-config or errors.
int options_parse(int argc, char **argv, const struct handover *handover,
                  struct agent_options *options);
void options_free(struct agent_options *options);

// True also for a backend that cannot be left out, such as "agent" and "symbols".
bool options_backend_enabled(const struct agent_options *options, const char *name);
