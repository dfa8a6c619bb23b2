// What Pyroscope is sent, and what its answers mean. Nothing here does I/O.
#pragma once

#include "base/buffer.h"

// Limit: labels. Past it: refused.
#define LIMIT_PUSH_LABELS 16U

// `name{label=value,...}` has no way to quote these.
#define PYROSCOPE_LABEL_STOPS ",{}"

enum pyroscope_route {
  PYROSCOPE_PUSH,   // whose answers tell an outage from a bad profile
  PYROSCOPE_INGEST, // for a server or a proxy that has only this one
};

// Each begins with a slash.
extern const char *const pyroscope_paths[2];

struct pyroscope_series {
  const char *service;
  const char *labels[LIMIT_PUSH_LABELS]; // each NAME=VALUE
  size_t label_count;
};

struct pyroscope_profile {
  uint64_t from_s, until_s;
  const char *host, *recorder; // labels, unless the series has its own
  bool is_wall;
  struct buffer pprof;
};

// The body for PYROSCOPE_PUSH.
void pyroscope_write_push(const struct pyroscope_series *series,
                          const struct pyroscope_profile *profile, struct buffer *out);
// The `name` for PYROSCOPE_INGEST, whose body is the pprof alone.
void pyroscope_write_name(const struct pyroscope_series *series,
                          const struct pyroscope_profile *profile, struct buffer *out);

enum push_outcome {
  PUSH_ACCEPTED,
  PUSH_REJECTED,        // for what it holds, so trying again is of no use
  PUSH_TOO_LARGE,       // but its parts may not be
  PUSH_THROTTLED,       // for now, or for good if it is larger than the server's burst
  PUSH_TOO_MANY_SERIES, // until some have gone idle
  PUSH_FAILED,          // for a reason that may pass
  PUSH_MISDIRECTED,     // the URL, the credentials, the certificate or the labels are wrong
};

enum push_outcome pyroscope_judge(enum pyroscope_route route, long status, const char *body);
