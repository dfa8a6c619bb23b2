// What lies behind sonde/client.h. The rest of this folder may change with any release.
#pragma once

#include "base/text.h"
#include "lib/client.h"
#include "sonde/client.h"

struct sonde_client {
  struct client *connection;
};

// Returns `result`, and after a failure gives the caller its sentence.
static inline int public_result(int result, const struct error *inner, struct sonde_error *error) {
  if (result < 0 && error)
    TEXT_COPY(error->message, inner->message);
  return result;
}
