// The stream of one capture: encodes stacks, sends each distinct one once, waits for a
// slow client within a bounded backlog, and keeps the accounts: seen = delivered + lost.
#pragma once

#include "profile/profile_sink.h"
#include "profile/walk.h"

struct profile_stream;

// Samples may be added before the call's reply; they wait. NULL when out of memory.
struct profile_stream *profile_stream_new(const struct sonde_host *host, struct sonde_call *call);
// The same for any other sink, which must outlive it.
struct profile_stream *profile_stream_new_into(struct profile_sink *sink);
void profile_stream_free(struct profile_stream *stream);
// How many there are in the agent.
uint32_t profile_stream_count(void);

// Sends the reply, and starts the clock of the capture's duration. Kernel buffers are part of the
// agent's memory, but recent kernels leave them out of its resident size.
void profile_stream_open(struct profile_stream *stream, sonde_ProfileStarted *started,
                         uint64_t kernel_buffer_bytes);

bool profile_stream_has_room(const struct profile_stream *stream);
void profile_stream_add_record(struct profile_stream *stream, unsigned record,
                               const pb_msgdesc_t *type, const void *message);
// Defines a module to the client, which may then read its files.
void profile_stream_announce(struct profile_stream *stream, struct module *module);
// Has the next flush send all that there is.
void profile_stream_hurry(struct profile_stream *stream);
// A sentence for the user, which is sent only once.
void profile_stream_notice(struct profile_stream *stream, const char *sentence);
// Counts as the agent's own.
void profile_stream_add_child_cpu(struct profile_stream *stream, uint64_t cpu_ns);
// Ask before unwinding. If the backlog is full, counts the sample as lost and returns false.
bool profile_stream_admit(struct profile_stream *stream);
// A running sample that stands for `multiple` of its weight. False if it was counted as lost.
bool profile_stream_add(struct profile_stream *stream, const struct sample *sample,
                        uint32_t multiple);
// A SAMPLE_EVENT.
void profile_stream_add_event(struct profile_stream *stream, const struct sample *sample);
// Adds to the figures of ProfileTotals that have these names.
void profile_stream_cover(struct profile_stream *stream, uint64_t account_cpu_ns,
                          uint64_t account_kernel_ns, uint64_t sampled_cpu_ns);
// A CPU budget has held the capture back for this much longer, at `hz` or else 0.
void profile_stream_slowed(struct profile_stream *stream, uint64_t duration_ns, uint32_t hz);
// Only for profile_stream_take_totals: a client is told of the whole agent's time instead.
void profile_stream_spent(struct profile_stream *stream, uint64_t cpu_ns);
// Counts samples that were taken and cannot be delivered.
void profile_stream_lose(struct profile_stream *stream, const char *reason, uint64_t count);
void profile_stream_warn(struct profile_stream *stream, const char *what, uint64_t count);

// A stack that the client has been sent, for samples that are counted later. It lapses when the
// stream starts over, and its samples then go without a stack. Zeroed has lapsed.
struct held_stack {
  uint32_t number, epoch;
  enum truncation truncation;
};

// Samples of one thread in one place, each worth `weight`.
struct profile_span {
  struct held_stack stack;
  sonde_ThreadState state;
  uint64_t count, weight;
  uint64_t time_ns; // of the first; 0 if unknown
};

// A span that the client goes on adding to, so that its length costs nothing. Zeroed is closed.
struct profile_wait {
  uint32_t thread_number, epoch;
  enum truncation truncation;
};

// Changes when the stream starts over, which also closes every wait.
uint32_t profile_stream_epoch(struct profile_stream *stream);
// The result has lapsed if the backlog is full.
struct held_stack profile_stream_hold(struct profile_stream *stream, const struct stack *stack);
void profile_stream_add_span(struct profile_stream *stream, struct thread *thread,
                             const struct profile_span *span);
// These two return false, having counted nothing, if the backlog is full.
bool profile_stream_open_wait(struct profile_stream *stream, struct thread *thread,
                              const struct profile_span *span, struct profile_wait *wait);
bool profile_stream_extend_waits(struct profile_stream *stream, uint64_t count, uint64_t weight,
                                 uint64_t time_ns);
void profile_stream_close_wait(struct profile_stream *stream, struct profile_wait *wait);

// Zeroed is none.
struct wait_side {
  struct thread *thread;
  struct held_stack stack;
};

// Fills in the message's start, threads and stacks. Counts it as `waits_lost` if there is no room.
void profile_stream_add_long_wait(struct profile_stream *stream, sonde_ProfileWait *message,
                                  uint64_t start_ns, struct wait_side waiter,
                                  struct wait_side waker);

// Sends what is worth a frame: call it after each batch, and a few times a second.
void profile_stream_flush(struct profile_stream *stream);
// The same, where every sample from before `time_ns` has been added.
void profile_stream_flush_through(struct profile_stream *stream, uint64_t time_ns, bool is_urgent);

// These three are for a sink that cuts the stream into parts.
// The time of the last profile_stream_flush_through.
uint64_t profile_stream_complete_ns(const struct profile_stream *stream);
// Moves the accounts since the last call to `totals`.
void profile_stream_take_totals(struct profile_stream *stream, sonde_ProfileTotals *totals);
// With an empty backlog: what follows will refer to nothing before it. Returns the time that its
// first sample is counted from.
uint64_t profile_stream_restart(struct profile_stream *stream);

// Stops the clock. `reason` is for ProfileTotals.end_reason.
void profile_stream_stop(struct profile_stream *stream, const char *reason);
// Sends the rest and the totals, and completes the call. If the client has no room yet, returns
// false: try again when the call is writable.
bool profile_stream_end(struct profile_stream *stream, uint64_t target_cpu_ns);
// Completes the call with a failure.
void profile_stream_fail(struct profile_stream *stream, int error, const char *sentence);
