// The latest graphs that the page has asked for, so that a reload or a shared link finds them.
#pragma once

#include "bridges/http/reply.h"

// Limit: graphs that a server keeps. Past it: the oldest is forgotten.
#define LIMIT_HTTP_GRAPHS 64U

// Zeroed is empty.
struct graphs {
  struct reply kept[LIMIT_HTTP_GRAPHS]; // a ring
  size_t first, count, bytes;
};

// Keeps a copy, and gives both their `graph_id`. Short of memory, it does neither.
void graphs_keep(struct graphs *graphs, struct reply *reply);
// Fills in a copy, or a refusal.
void graphs_answer(const struct graphs *graphs, const char *id, struct reply *reply);
void graphs_free(struct graphs *graphs);
