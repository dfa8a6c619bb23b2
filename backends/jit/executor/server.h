// The executor's end of the channel. Whichever thread holds the server's lock serves requests and
// may touch the executor's state: the main thread, or one that waits for a compile.
#pragma once

#include "backends/jit/channel.h"
#include "backends/jit/executor/state.h"
#include "backends/jit/methods.h"
#include "base/error.h"

// Each returns 0, or a negative errno that `error` explains.
#define DECLARE_HANDLER(title, id, function, ...)                                                  \
  int serve_##function(const void *message, union jit_reply *reply, struct error *error);
JIT_METHODS(DECLARE_HANDLER)

// Safe in a signal handler.
void server_send(struct channel_header header, const void *body, size_t size);
// `message` is ignored after a failure, and `error` otherwise.
void server_reply(uint32_t id, int result, const pb_msgdesc_t *type, const void *message,
                  const struct error *error);

// Answers a CHANNEL_REQUEST.
typedef void server_handler(const struct channel_packet *packet, size_t size);
_Noreturn void server_run(server_handler *handler);

// Brackets client code, so that other threads can ask for compiles meanwhile.
void server_pause(void);
void server_resume(void);

// From any thread: asks the client, and serves its requests until it answers.
int server_compile(uint64_t trampoline, uint64_t *address, struct error *error);
