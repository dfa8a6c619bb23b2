// The HTTP server: one thread, which routes requests and leaves all that can block to jobs.
#pragma once

#include "bridges/http/guard.h"
#include "bridges/http/listener.h"
#include "bridges/http/question.h"

struct server_options {
  struct listener listener; // resolved
  struct guard guard;
  struct question defaults;                // with no address, the server starts an agent of its own
  const char *certificate_file, *key_file; // both NULL for plain HTTP
  uint64_t max_profiles;
};

// Serves until SIGTERM, SIGINT or SIGHUP.
int server_run(struct server_options *options, struct error *error);
