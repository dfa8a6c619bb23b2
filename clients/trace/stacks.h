// The user stacks of a trace's events. They come from a capture that runs beside the trace, and was
// attached to the same events first, so each is taken just before its event is written.
#pragma once

#include "capture/capture.h"
#include "profile/stack_frames.h"
#include "proto/trace.pb.h"
#include "trace/decoder.h"

// Zeroed is idle.
struct trace_stacks {
  struct capture capture;
  struct buffer pending;
  struct taken_stack *taken; // once named, by thread and then time
  size_t count, capacity;
  struct profile *profile;
  uint32_t *named; // the profile's stack for each of the capture's
  struct stack_frames frames;
  struct event_stack found;
  size_t name_capacity;
  uint64_t unmatched; // the target's events that have no stack
};

void trace_stacks_free(struct trace_stacks *stacks);

// Borrows the client. Comes before the trace is started.
int trace_stacks_start(struct trace_stacks *stacks, struct client *client,
                       const sonde_TraceRequest *trace, struct error *error);
// To be called often while the trace runs.
void trace_stacks_step(struct trace_stacks *stacks);
// Stops the capture, and names its stacks. What came before a failure can still be found.
int trace_stacks_finish(struct trace_stacks *stacks, struct error *error);

// For decoder.find_stack, whose context is a `struct trace_stacks`.
const struct event_stack *trace_stacks_find(void *context, const struct trace_event *event);
