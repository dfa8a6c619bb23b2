// The stream of one profiling call: encodes stacks, sends each distinct one once, waits for a
// slow client within a bounded backlog, and keeps the accounts: seen = delivered + lost.
#pragma once

#include "sonde/backend.h"
#include "stacks/walk.h"

struct profile_stream;

// Samples may be added before the call's reply; they wait. NULL when out of memory.
struct profile_stream *profile_stream_new(const struct sonde_host *host, struct sonde_call *call);
void profile_stream_free(struct profile_stream *stream);
// How many there are in the agent.
uint32_t profile_stream_count(void);

// Sends the reply, and starts the clock of the capture's duration. Kernel buffers are part of the
// agent's memory, but recent kernels leave them out of its resident size.
void profile_stream_open(struct profile_stream *stream, sonde_ProfileStarted *started,
                         uint64_t kernel_buffer_bytes);

// Ask before unwinding. If the backlog is full, counts the sample as lost and returns false.
bool profile_stream_admit(struct profile_stream *stream);
void profile_stream_add(struct profile_stream *stream, struct thread *thread,
                        const struct stack *stack, uint64_t time_ns, uint64_t weight);
// Counts samples that were taken and cannot be delivered.
void profile_stream_lose(struct profile_stream *stream, const char *reason, uint64_t count);
void profile_stream_trouble(struct profile_stream *stream, const char *what, uint64_t count);

// Sends what is worth a frame: call it after each batch, and a few times a second.
void profile_stream_flush(struct profile_stream *stream);

// Stops the clock. `reason` is for ProfileTotals.end_reason.
void profile_stream_stop(struct profile_stream *stream, const char *reason);
// Sends the rest and the totals, and completes the call. If the client has no room yet, returns
// false: try again when the call is writable.
bool profile_stream_end(struct profile_stream *stream, uint64_t target_cpu_ns);
