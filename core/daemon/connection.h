// Moves one session's bytes over its descriptors, and enforces its deadlines.
#pragma once

#include "session/session.h"

struct connection_options {
  int read_fd, write_fd; // owned by the connection, even if it fails to open; may be the same
  struct registry *registry;
  const char *peer;
  uint32_t rights;
  const char *token;
  bool is_tcp;
};

struct connection_counters {
  uint32_t open;
  uint64_t refused, bytes_sent;
};

int connection_open(const struct connection_options *options);
const struct connection_counters *connection_counters(void);

// Drops all that have been open for this long without a hello. Returns whether there were any.
bool connections_evict_silent(uint32_t silence_ms);
void connections_shut_down(void);
// Drops every connection at once.
void connections_abort(void);
