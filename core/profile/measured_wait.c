#include "profile/measured_wait.h"

void measured_wait_forget(struct waiter *waiter) {
  waiter_close_wait(waiter);
  list_remove(&waiter->stage);
  waiter->phase = PHASE_RUNNING;
}

void measured_wait_end(struct waiter *waiter, struct sample_header *header) {
  const struct wall_clock *clock = waiter->clock;
  struct measured_wait *wait = &header->wait;
  const struct blocked_sample *blocked = &waiter->blocked;
  if (waiter_may_be_blocked(waiter) && blocked->kind == BLOCKED_WAITING &&
      blocked->start_ns >= wait->since_ns && blocked->end_ns < header->time_ns) {
    wait->read_stack = blocked->stack.number;
    wait->read_epoch = blocked->stack.epoch;
    wait->read_truncation = (uint8_t)blocked->stack.truncation;
  }
  measured_wait_forget(waiter);
  wait->may_repeat = waiter->was_sent_unfinished;
  // A thread that has joined a cgroup has waited in it only since it was first seen there.
  if (wait->began_earlier)
    wait->first_ns = MAX(wait->first_ns, waiter->since_ns);
  waiter->paid_tick = MAX(waiter->paid_tick, wall_clock_ticks(clock, wait->since_ns));
  if (wait->is_exact) {
    wait->blocked_count = waiter_take_ticks(waiter, wait->woken_ns);
    wait->runnable_count = waiter_take_ticks(waiter, header->time_ns);
  } else if (wait->since_ns < clock->start_ns || wait->since_ns >= clock->stop_ns) {
    wait->blocked_count = wait->runnable_count = 0;
  }
  waiter_begin_phase(waiter, PHASE_RUNNING, header->time_ns);
}

static void pay(const struct wall_clock *clock, struct thread *thread, struct profile_span span,
                uint64_t end_ns, bool is_exact) {
  // A drawn wait stands for others on both sides of it.
  uint64_t tick = wall_clock_ticks(clock, end_ns) + (is_exact ? 0 : span.count / 2);
  span.weight = clock->period_ns;
  span.time_ns = wall_clock_period_end_ns(clock, tick - MIN(tick, span.count));
  if (span.count)
    profile_stream_add_span(clock->stream, thread, &span);
}

void measured_wait_send(struct wall_clock *clock, struct sample sample, struct stack user) {
  const struct measured_wait *wait = &sample.header.wait;
  // Only kernel frames are left of a wait whose stack could not be copied.
  if (!wait->has_user_stack) {
    user = (struct stack){.truncation = TRUNCATION_NOT_SEEN};
    sample.stack.truncation = TRUNCATION_NOT_SEEN;
  }
  // A process that ends its waits by exiting takes its runtime's names with it.
  struct held_stack read = {wait->read_stack, wait->read_epoch, wait->read_truncation};
  if (!(sample.stack.warning || sample.stack.truncation) || read.truncation ||
      read.epoch != profile_stream_epoch(clock->stream))
    read.epoch = 0;
  if (wait->blocked_count || wait->runnable_count) {
    struct held_stack stack = read.epoch ? read : profile_stream_hold(clock->stream, &user);
    pay(clock, sample.thread, (struct profile_span){stack, wait->state, wait->blocked_count},
        wait->woken_ns, wait->is_exact);
    pay(clock, sample.thread,
        (struct profile_span){stack, sonde_ThreadState_THREAD_RUNNABLE, wait->runnable_count},
        sample.header.time_ns, wait->is_exact);
  }
  long_waits_send_sample(&clock->long_waits, &sample, read);
}
