// Waits that are sent one by one, and the wakers' stacks that are kept until then.
#pragma once

#include "base/table.h"
#include "profile/profile_stream.h"
#include "profile/source.h"

enum {
  DEFAULT_LONGER_THAN_MS = 10
};

struct long_waits {
  struct tracker *tracker;
  struct profile_stream *stream;
  uint64_t longer_than_ns, start_ns, stop_ns;
  struct table wakers; // by the wait that each ended
  struct list order;   // of the same, oldest first
};

struct long_wait {
  uint64_t start_ns, woken_ns, end_ns; // a thread that was preempted is woken as it starts
  sonde_ThreadState state;
  sonde_WaitCause cause;
  bool began_earlier, is_unfinished, was_throttled;
  bool may_repeat; // it is, or was, also sent unfinished
};

// Also tells the client, in the source's description, what to expect.
void long_waits_init(struct long_waits *waits, struct sample_source *source,
                     struct profile_stream *stream);
void long_waits_free(struct long_waits *waits);

// For a wait with no known waker. Sends nothing unless it is long.
void long_waits_send(struct long_waits *waits, uint32_t pid, uint32_t tid, struct long_wait wait,
                     struct held_stack stack);
// For a SAMPLE_WAIT, with the waker that came before it. Unless it has lapsed, `stack` replaces its
// own.
void long_waits_send_sample(struct long_waits *waits, const struct sample *sample,
                            struct held_stack stack);

// A SAMPLE_WAKER's header comes in order, and its stack perhaps later. Repeating the first is safe.
void long_waits_expect_waker(struct long_waits *waits, const struct sample_header *header);
void long_waits_add_waker(struct long_waits *waits, const struct sample *sample);
// Whether the stack of a SAMPLE_WAIT's waker has yet to come.
bool long_waits_lack_waker(const struct long_waits *waits, const struct sample_header *header);
