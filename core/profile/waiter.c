#include "profile/waiter.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"

// Limit: a thread's time that awaits a stack. Past it: it is sent without a new one.
#define LIMIT_WALL_OWED_MS 250U

enum {
  SHORTEST_CLASS_US = 256,
  // A CPU's clock can be this far from its next sample without having missed one.
  UNSAMPLED_SLACK_PERIODS = 2,
  // A thread's time in a run queue is read again when it may have grown by a period, at the rate
  // at which it last grew, or else after this long.
  LONGEST_DELAY_PAUSE_MS = 32,
};

static uint64_t elapsed_ns(const struct wall_clock *clock, uint64_t time_ns) {
  return time_ns > clock->start_ns ? MIN(time_ns, clock->stop_ns) - clock->start_ns : 0;
}

// Evenly spaced ticks could fall in step with a program's own period.
static uint64_t tick_offset_ns(const struct wall_clock *clock, uint64_t index) {
  return 1 + hash_u64(clock->start_ns + index) % clock->period_ns;
}

uint64_t wall_clock_ticks(const struct wall_clock *clock, uint64_t time_ns) {
  uint64_t after_ns = elapsed_ns(clock, time_ns), index = after_ns / clock->period_ns;
  return index + (after_ns % clock->period_ns >= tick_offset_ns(clock, index));
}

uint64_t wall_clock_tick_time_ns(const struct wall_clock *clock, uint64_t count) {
  return clock->start_ns + (count - 1) * clock->period_ns + tick_offset_ns(clock, count - 1);
}

uint64_t wall_clock_period_end_ns(const struct wall_clock *clock, uint64_t count) {
  return clock->start_ns + count * clock->period_ns;
}

void waiter_init(struct waiter *waiter, struct wall_clock *clock, uint32_t pid, uint32_t tid) {
  *waiter = (struct waiter){.clock = clock, pid, tid};
  waiter->runnable.last_state = sonde_ThreadState_THREAD_RUNNABLE;
  for (size_t i = 0; i < LENGTH_CLASSES; i++)
    waiter->waits[i].last_state = sonde_ThreadState_THREAD_WAITING;
}

void waiter_close_wait(struct waiter *waiter) {
  if (!waiter->wait.epoch)
    return;
  profile_stream_close_wait(waiter->clock->stream, &waiter->wait);
  waiter->paid_tick = waiter->clock->tick;
}

uint64_t waiter_take_ticks(struct waiter *waiter, uint64_t time_ns) {
  waiter_close_wait(waiter);
  uint64_t tick = MAX(wall_clock_ticks(waiter->clock, time_ns), waiter->paid_tick);
  uint64_t count = tick - waiter->paid_tick;
  waiter->paid_tick = tick;
  return waiter->is_kernel_thread ? 0 : count;
}

// For the ticks that end with `last_tick`.
static void pay_until(const struct waiter *waiter, struct held_stack stack, sonde_ThreadState state,
                      uint64_t count, uint64_t last_tick) {
  const struct wall_clock *clock = waiter->clock;
  if (!count)
    return;
  struct thread *thread = tracker_thread(clock->tracker, waiter->pid, waiter->tid);
  uint64_t time_ns = wall_clock_period_end_ns(clock, last_tick - MIN(last_tick, count));
  if (thread)
    profile_stream_add_span(clock->stream, thread,
                            &(struct profile_span){stack, state, count, clock->period_ns, time_ns});
  else
    profile_stream_lose(clock->stream, "no_memory", count);
}

static void pay(const struct waiter *waiter, struct held_stack stack, sonde_ThreadState state,
                uint64_t count) {
  pay_until(waiter, stack, state, count, waiter->paid_tick);
}

static bool is_long(const struct waiter *waiter, uint64_t end_ns) {
  return !waiter->is_kernel_thread &&
         end_ns >= waiter->since_ns + waiter->clock->long_waits.longer_than_ns;
}

// It may have been meant for an earlier wait, and have come late.
static bool was_seen(const struct waiter *waiter, uint64_t end_ns) {
  const struct blocked_sample *blocked = &waiter->blocked;
  return blocked->end_ns && blocked->start_ns >= waiter->since_ns && blocked->end_ns < end_ns;
}

static void send_preemption(struct waiter *waiter, struct held_stack stack) {
  if (waiter->preemption.end_ns)
    long_waits_send(&waiter->clock->long_waits, waiter->pid, waiter->tid, waiter->preemption,
                    stack);
  waiter->preemption.end_ns = 0;
}

// The present phase, of which the last `runnable_ns` were spent waiting for a CPU.
static void send_phase(struct waiter *waiter, uint64_t end_ns, uint64_t runnable_ns,
                       bool is_unfinished) {
  const struct blocked_sample *blocked = &waiter->blocked;
  bool is_seen = was_seen(waiter, end_ns == waiter->clock->stop_ns ? UINT64_MAX : end_ns);
  bool has_stack = is_seen && blocked->kind == BLOCKED_WAITING;
  if (!is_long(waiter, end_ns) || waiter->phase == PHASE_RUNNING ||
      (is_seen && blocked->kind == BLOCKED_GONE) || (waiter->phase == PHASE_UNKNOWN && !has_stack))
    return;
  struct long_wait wait = {waiter->since_ns,
                           end_ns - MIN(runnable_ns, end_ns - waiter->since_ns),
                           end_ns,
                           has_stack ? blocked->state : sonde_ThreadState_THREAD_WAITING,
                           .began_earlier = waiter->phase == PHASE_UNKNOWN,
                           .is_unfinished = is_unfinished,
                           .may_repeat = waiter->was_sent_unfinished};
  if (waiter->phase == PHASE_PREEMPTED)
    wait.woken_ns = wait.start_ns;
  else if (is_seen)
    wait.woken_ns =
        has_stack ? MAX(wait.woken_ns, blocked->start_ns) : MIN(wait.woken_ns, blocked->end_ns);
  if (waiter->phase == PHASE_PREEMPTED && !is_unfinished) {
    send_preemption(waiter, waiter->runnable.last_stack);
    waiter->preemption = wait;
    return;
  }
  long_waits_send(&waiter->clock->long_waits, waiter->pid, waiter->tid, wait,
                  has_stack ? blocked->stack : (struct held_stack){0});
}

bool waiter_lacks_reading(const struct waiter *waiter, uint64_t time_ns, uint64_t known_ns,
                          uint32_t epoch) {
  const struct blocked_sample *blocked = &waiter->blocked;
  return waiter_may_be_blocked(waiter) && is_long(waiter, time_ns) &&
         (!was_seen(waiter, known_ns) ||
          (blocked->kind == BLOCKED_WAITING && blocked->stack.epoch != epoch));
}

void waiter_send_unfinished(struct waiter *waiter, uint64_t time_ns) {
  waiter->was_sent_unfinished |= waiter->phase != PHASE_RUNNING && is_long(waiter, time_ns);
  send_phase(waiter, time_ns, 0, true);
}

static void debt_pay(const struct waiter *waiter, struct debt *debt) {
  pay(waiter, debt->last_stack, debt->last_state, debt->count);
  debt->count = 0;
}

// A stack stands in for a bounded time only: the thread may have gone on to other work.
static void debt_add(const struct waiter *waiter, struct debt *debt, uint64_t count) {
  debt->count += count;
  if (debt->count * waiter->clock->period_ns < LIMIT_WALL_OWED_MS * NS_PER_MS)
    return;
  debt_pay(waiter, debt);
  debt->last_stack = (struct held_stack){0};
  if (debt != &waiter->runnable)
    debt->last_state = sonde_ThreadState_THREAD_WAITING;
}

// NULL for a wait whose start is unknown, or that was long enough to be seen. If such a one was
// missed, the agent was kept from its work, and those that it did see are no fair draw.
static struct debt *debt_of_length(struct waiter *waiter, uint64_t end_ns) {
  if (waiter->phase != PHASE_BLOCKED ||
      end_ns >= waiter->since_ns + 2 * waiter->clock->look_period_ns)
    return NULL;
  uint64_t below_ns = SHORTEST_CLASS_US * NS_PER_US;
  for (size_t i = 0; i < LENGTH_CLASSES; i++, below_ns *= 4)
    if (end_ns < waiter->since_ns + below_ns)
      return &waiter->waits[i];
  return NULL;
}

// The file has its time on a CPU, its time in a run queue, and its number of turns.
void waiter_read_delay(struct waiter *waiter) {
  char text[96];
  const char *field = !waiter->clock->measures_waits &&
                              file_read_text(text, sizeof text, "/proc/%u/task/%u/schedstat",
                                             waiter->pid, waiter->tid) > 0
                          ? strchr(text, ' ')
                          : NULL;
  if (!field)
    return;
  uint64_t delay_ns = strtoull(field, NULL, 10), now_ns = clock_now_ns();
  bool has_grown = waiter->knows_delay && delay_ns >= waiter->delay_ns;
  double periods = (double)(delay_ns - waiter->delay_ns + 1) / (double)waiter->clock->period_ns;
  double pause_ns = has_grown ? (double)(now_ns - waiter->delay_read_ns) / periods : 0;
  waiter->delay_due_ns =
      now_ns + (uint64_t)MIN(pause_ns, (double)(LONGEST_DELAY_PAUSE_MS * NS_PER_MS));
  waiter->delay_read_ns = now_ns;
  waiter->queued_ns = has_grown ? waiter->queued_ns + (int64_t)(delay_ns - waiter->delay_ns) : 0;
  waiter->delay_ns = delay_ns;
  waiter->knows_delay = true;
}

// Switch records do not show when a thread was woken. But what the kernel counts as time in a run
// queue, less the time for which it was preempted, lies at the ends of its waits. Returns how many
// of a wait's ticks that makes runnable.
static uint64_t take_queued_ticks(struct waiter *waiter, uint64_t least, uint64_t most) {
  int64_t period_ns = (int64_t)waiter->clock->period_ns;
  uint64_t count = (uint64_t)(MAX(waiter->queued_ns + period_ns / 2, 0) / period_ns);
  count = MIN(MAX(count, least), most);
  waiter->queued_ns -= (int64_t)count * period_ns;
  return count;
}

// The thread had not run again before `end_ns`.
static void end_wait(struct waiter *waiter, uint64_t end_ns, bool has_ended) {
  struct wall_clock *clock = waiter->clock;
  const struct blocked_sample *blocked = &waiter->blocked;
  uint64_t count = waiter_take_ticks(waiter, end_ns);
  bool is_seen = was_seen(waiter, end_ns);
  if (is_seen && blocked->kind == BLOCKED_GONE)
    return;
  // One that was seen awake had only a CPU left to wait for.
  bool was_awake = is_seen && blocked->kind == BLOCKED_NOT;
  bool has_stack = is_seen && blocked->kind == BLOCKED_WAITING;
  if (clock->delay_reads_left &&
      ((count && end_ns >= waiter->delay_due_ns) || (has_ended && is_long(waiter, end_ns)))) {
    clock->delay_reads_left--;
    waiter_read_delay(waiter);
  }
  if (has_ended)
    send_phase(waiter, end_ns, (uint64_t)MAX(waiter->queued_ns, 0), false);
  uint64_t awake_ns = waiter->phase == PHASE_UNKNOWN ? 0 : blocked->end_ns;
  uint64_t awake = was_awake ? waiter->paid_tick - wall_clock_ticks(clock, awake_ns) : 0;
  uint64_t queued = take_queued_ticks(waiter, awake, count);
  count -= queued;

  struct debt *debt = debt_of_length(waiter, was_awake ? blocked->end_ns : end_ns);
  if (has_stack && debt) {
    count += debt->count;
    *debt = (struct debt){0, blocked->stack, blocked->state};
  }
  if (has_stack)
    pay_until(waiter, blocked->stack, blocked->state, count, waiter->paid_tick - queued);
  else if (debt)
    debt_add(waiter, debt, count);
  else
    pay(waiter, (struct held_stack){0}, sonde_ThreadState_THREAD_WAITING, count);
  struct held_stack stack = has_stack ? blocked->stack
                            : debt    ? debt->last_stack
                                      : (struct held_stack){0};
  if (stack.epoch)
    pay(waiter, stack, sonde_ThreadState_THREAD_RUNNABLE, queued);
  else
    debt_add(waiter, &waiter->runnable, queued);
}

// The CPU clock's samples account for a running thread, but for an ordinary user it takes none in
// the kernel. That time is what is left over.
static void end_run(struct waiter *waiter, uint64_t time_ns) {
  const struct wall_clock *clock = waiter->clock;
  if (clock->samples_kernel || time_ns <= waiter->since_ns)
    return;
  waiter->unsampled_ns +=
      (int64_t)(elapsed_ns(clock, time_ns) - elapsed_ns(clock, waiter->since_ns));
  int64_t count = waiter->unsampled_ns / (int64_t)clock->period_ns - UNSAMPLED_SLACK_PERIODS;
  if (count <= 0)
    return;
  waiter->unsampled_ns -= count * (int64_t)clock->period_ns;
  pay(waiter, (struct held_stack){0}, sonde_ThreadState_THREAD_IN_KERNEL, (uint64_t)count);
}

void waiter_lose_time(struct waiter *waiter, uint64_t time_ns) {
  profile_stream_lose(waiter->clock->stream, "ring_full", waiter_take_ticks(waiter, time_ns));
  waiter->knows_delay = false;
}

// If it was thought to be off its CPU, the record of its return was lost.
void waiter_end_as_running(struct waiter *waiter, uint64_t time_ns) {
  if (waiter->phase == PHASE_RUNNING || (waiter->phase == PHASE_UNKNOWN && !waiter->wait.epoch))
    end_run(waiter, time_ns);
  else
    profile_stream_lose(waiter->clock->stream, "ring_full", waiter_take_ticks(waiter, time_ns));
}

static void end_off_cpu(struct waiter *waiter, uint64_t time_ns, bool has_ended) {
  if (has_ended && waiter->phase == PHASE_PREEMPTED)
    send_phase(waiter, time_ns, 0, false);
  if (waiter->phase == PHASE_PREEMPTED) {
    uint64_t end_ns = MAX(MIN(time_ns, waiter->clock->stop_ns), waiter->since_ns);
    waiter->queued_ns -= (int64_t)(end_ns - waiter->since_ns);
    debt_add(waiter, &waiter->runnable, waiter_take_ticks(waiter, time_ns));
  } else if (waiter->phase != PHASE_RUNNING) {
    end_wait(waiter, time_ns, has_ended);
  }
}

void waiter_end_as_off_cpu(struct waiter *waiter, uint64_t time_ns) {
  end_off_cpu(waiter, time_ns, true);
}

void waiter_cut_off(struct waiter *waiter, uint64_t time_ns) {
  send_phase(waiter, MIN(time_ns, waiter->clock->stop_ns), 0, true);
  end_off_cpu(waiter, time_ns, false);
}

void waiter_begin_phase(struct waiter *waiter, enum waiter_phase phase, uint64_t time_ns) {
  waiter->phase = phase;
  waiter->was_sent_unfinished = false;
  waiter->since_ns = time_ns;
  waiter->paid_tick = MAX(waiter->paid_tick, wall_clock_ticks(waiter->clock, time_ns));
}

// A preempted thread goes on where it was, so its next sample stands for the time that it waited.
void waiter_ran_in(struct waiter *waiter, struct held_stack stack) {
  waiter->runnable.last_stack = stack;
  send_preemption(waiter, stack);
  debt_pay(waiter, &waiter->runnable);
}

// An open wait goes on being counted after its thread is woken. What that has left owing comes out
// of the next waits, before they are opened.
int waiter_open_wait(struct waiter *waiter) {
  struct wall_clock *clock = waiter->clock;
  uint64_t queued = take_queued_ticks(waiter, 0, clock->tick - waiter->paid_tick);
  waiter->paid_tick += queued;
  pay(waiter, waiter->blocked.stack, sonde_ThreadState_THREAD_RUNNABLE, queued);
  if (waiter->paid_tick == clock->tick)
    return -EBUSY;
  struct thread *thread = tracker_thread(clock->tracker, waiter->pid, waiter->tid);
  struct profile_span span = {waiter->blocked.stack, waiter->blocked.state,
                              clock->tick - waiter->paid_tick, clock->period_ns,
                              wall_clock_period_end_ns(clock, waiter->paid_tick)};
  return thread && profile_stream_open_wait(clock->stream, thread, &span, &waiter->wait) ? 0
                                                                                         : -ENOBUFS;
}

void waiter_finish(struct waiter *waiter) {
  send_preemption(waiter, waiter->runnable.last_stack);
  waiter_close_wait(waiter);
  debt_pay(waiter, &waiter->runnable);
  for (size_t i = 0; i < LENGTH_CLASSES; i++)
    debt_pay(waiter, &waiter->waits[i]);
}
