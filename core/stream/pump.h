// Helpers for backends that stream, built on the backend interface alone.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "sonde/backend.h"

// Sends as much of `queue` as the stream has room for. True if the queue is now empty.
bool stream_flush(const struct sonde_host *host, struct sonde_call *call, struct buffer *queue);

enum {
  PUMP_DONE,
  PUMP_MORE,
  PUMP_WAITING, // for a helper
};

// Does one small step, appending any output. Returns one of the above or a negative errno.
typedef int pump_producer(void *context, struct buffer *out, struct error *error);

// Replies to `call`, then streams all that `produce` gives, in slices and only as fast as the
// client takes it. Completes the call and runs `release`, whatever happens.
void pump_start(const struct sonde_host *host, struct sonde_call *call, pump_producer *produce,
                void (*release)(void *context), void *context);
