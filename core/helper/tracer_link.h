// A tracer is a child of the agent that stops threads with ptrace, on a reactor of its own.
//
// When a tracer dies, the kernel sets its threads going as they are: with traps in their code, or
// in the middle of a call that it had taken apart. So the agent never traces. A tracer outlives
// it, lets its threads go in good order, and only then exits. It may also wait for a target's
// memory or files, which the agent may not.
//
// The link between the two carries messages and descriptors, and never blocks either side.
#pragma once

#include "helper/helper.h"

// Both sides are one program, so a body may be any structure. Its alignment is 8.
struct tracer_message {
  uint32_t kind, id;
  uint64_t value;
  const void *body;
  size_t size;
};

// `message` is NULL, once, if the other side has gone or the link has run out of memory.
typedef void tracer_receiver(void *context, const struct tracer_message *message);

struct tracer_link;

int tracer_link_spawn(const char *name, tracer_receiver *receive, void *context,
                      struct tracer_link **link);
// Accepts NULL, and may be called by the receiver. The tracer then finishes by itself.
void tracer_link_close(struct tracer_link *link);

void tracer_link_send(struct tracer_link *link, struct tracer_message message);
// A copy of `fd` goes with the next message. Its receiver has to take it, and gets -1 if there was
// no room for it.
void tracer_link_attach_fd(struct tracer_link *link, int fd);
int tracer_link_take_fd(struct tracer_link *link);

// The tracer's side. What it sends during a turn of its loop goes out at the end of that turn.
struct tracer_program {
  int (*start)(struct tracer_link *link);
  tracer_receiver *receive;
  // Runs after each turn. The tracer exits once this is false, the agent has gone, and
  // process/thread_stop.h has nothing left to do.
  bool (*is_busy)(void);
  // SIGTERM has made it give up on following calls: see restarts_give_up. May be NULL.
  void (*gave_up)(void);
};

int tracer_link_serve(const struct tracer_program *program, int fd);

// Makes the agent's program that tracer when it is run as `name`.
#define TRACER_DEFINE(name, program)                                                               \
  static int program##_main(const void *request UNUSED, int fd) {                                  \
    return tracer_link_serve(&(program), fd);                                                      \
  }                                                                                                \
  HELPER_DEFINE(name, program##_main, char)
