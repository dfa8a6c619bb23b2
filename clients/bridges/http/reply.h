// An answer to a request, before it becomes HTTP. Zeroed is empty.
#pragma once

#include "base/buffer.h"

enum content {
  CONTENT_TEXT,
  CONTENT_METRICS,
  CONTENT_JSON,
  CONTENT_HOME,
  CONTENT_HTML,
  CONTENT_SVG,
  CONTENT_PPROF,
};

// Plain data, as it crosses a pipe.
struct reply_head {
  unsigned status;
  enum content content;
  char warning[1024]; // of gaps in a profile, or ""
  char graph_id[17];  // if the server keeps it
};

struct reply {
  struct reply_head head;
  struct buffer body;
};

// Replaces the reply with a sentence.
void reply_say(struct reply *reply, unsigned status, const char *format, ...) PRINTF_LIKE(3);
// The status for a call to the agent that failed with this negative errno.
unsigned reply_status_for(int error);

struct MHD_Response;

// With all its headers. It borrows the body. NULL when out of memory.
struct MHD_Response *reply_to_response(const struct reply *reply);
