// Prometheus's text format. The agent's part comes from answer_metrics, and the server's from here.
#pragma once

#include "bridges/http/reply.h"

enum {
  // More than there are routes times statuses.
  SERVER_REPLY_KINDS = 128
};

struct server_counters {
  struct {
    const char *route;
    unsigned status;
    uint64_t count;
  } replies[SERVER_REPLY_KINDS];
  uint64_t start_unix_ns, sent_bytes, hang_ups, profiles, max_profiles;
};

// `route` must outlive the counters.
void server_counters_add_reply(struct server_counters *counters, const char *route,
                               unsigned status);

// Makes a whole scrape of what answer_metrics gave, even if that was a failure.
void metrics_finish(const struct server_counters *counters, struct reply *reply);
