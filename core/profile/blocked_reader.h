// The stacks of many blocked threads: read by helpers, a batch of one process's threads at a time,
// and walked in the loop.
#pragma once

#include "profile/blocked.h"
#include "profile/profile_stream.h"

// True only if the thread did not run between its two times.
struct blocked_sample {
  uint64_t start_ns, end_ns; // 0 for none
  enum blocked_kind kind;
  sonde_ThreadState state;
  struct held_stack stack;
};

struct blocked_reader;

// Borrows its arguments, and runs `job` when there are samples to take. NULL when out of memory.
struct blocked_reader *blocked_reader_new(struct tracker *tracker, struct walker *walker,
                                          struct profile_stream *stream, struct sonde_job *job);
void blocked_reader_free(struct blocked_reader *reader);

// False if there is no room for it until some samples have been taken.
bool blocked_reader_add(struct blocked_reader *reader, uint32_t pid, uint32_t tid);
// Has the threads that were added read. Each will give one sample.
void blocked_reader_submit(struct blocked_reader *reader);

// Returns 0 with a sample, -EAGAIN to be repeated in a later turn, -EINPROGRESS if the others have
// yet to come, or -ENODATA if there are no others.
int blocked_reader_take(struct blocked_reader *reader, uint32_t *tid,
                        struct blocked_sample *sample);
