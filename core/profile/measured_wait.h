// One thread's waits, from a source that measures them in the kernel. Such a source reports a wait
// once it has ended: every long one, and a fair draw of the others. Now and then it also lists the
// threads that are in an old wait, and promises to report the ends of those.
//
// Here PHASE_RUNNING means only that the thread's time is left to the source.
#pragma once

#include "profile/waiter.h"

// The thread is not in the wait that it was thought to be in.
void measured_wait_forget(struct waiter *waiter);
// Takes a SAMPLE_WAIT's header, in order, and sets how many samples it is worth.
void measured_wait_end(struct waiter *waiter, struct sample_header *header);
// Sends those samples, with the stack `user`, and the wait itself if it is long.
void measured_wait_send(struct wall_clock *clock, struct sample sample, struct stack user);
