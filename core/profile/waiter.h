// One thread's time off its CPU, by wall clock: which ticks it gets, in which state and with which
// stack. wall.h gives the method.
#pragma once

#include "profile/blocked_reader.h"
#include "profile/long_wait.h"

// What the threads of a capture share.
struct wall_clock {
  struct tracker *tracker;
  struct profile_stream *stream;
  bool samples_kernel, measures_waits;
  uint64_t period_ns, look_period_ns, start_ns, stop_ns;
  uint64_t tick; // up to which the open waits have been counted
  uint64_t delay_reads_left;
  struct long_waits long_waits;
};

// How many ticks there have been by `time_ns`, and when there will have been `count`.
uint64_t wall_clock_ticks(const struct wall_clock *clock, uint64_t time_ns);
uint64_t wall_clock_tick_time_ns(const struct wall_clock *clock, uint64_t count);
uint64_t wall_clock_period_end_ns(const struct wall_clock *clock, uint64_t count);

enum {
  // Waits of under 256 us, under 1 ms, and so on up to 256 ms. Shorter ones cannot be told apart:
  // those that are read are mostly those that the agent's own work made longer.
  LENGTH_CLASSES = 6
};

// Samples whose own stack was not read. They go to the next stack that is read in the same kind of
// wait on the same thread, which is a fair draw from the same waits.
struct debt {
  uint64_t count;
  struct held_stack last_stack;
  sonde_ThreadState last_state;
};

enum waiter_phase {
  PHASE_UNKNOWN,
  PHASE_RUNNING,
  PHASE_PREEMPTED,
  PHASE_BLOCKED,
};

struct waiter {
  struct list link, stage; // for its owner
  struct wall_clock *clock;
  uint32_t pid, tid;
  enum waiter_phase phase;
  bool is_kernel_thread, knows_delay, was_sent_unfinished;
  uint64_t since_ns;
  uint64_t paid_tick; // this phase has been counted up to here, or the clock's `tick` if it is open
  int64_t unsampled_ns;
  uint64_t delay_ns; // the kernel's count of its time in a run queue, when last read
  uint64_t delay_read_ns, delay_due_ns;
  int64_t queued_ns; // how much of that has yet to be counted as runnable
  struct blocked_sample blocked;
  struct held_stack switch_stack; // for the switch whose record comes next
  struct profile_wait wait;
  struct long_wait preemption; // a long one that awaits the thread's next sample, or zeroed
  struct debt runnable, waits[LENGTH_CLASSES];
};

void waiter_init(struct waiter *waiter, struct wall_clock *clock, uint32_t pid, uint32_t tid);
// Counts all that it is still owed.
void waiter_finish(struct waiter *waiter);

void waiter_begin_phase(struct waiter *waiter, enum waiter_phase phase, uint64_t time_ns);
// For a record that only a running thread can give.
void waiter_end_as_running(struct waiter *waiter, uint64_t time_ns);
void waiter_end_as_off_cpu(struct waiter *waiter, uint64_t time_ns);
// Likewise, for a phase whose true end is later.
void waiter_cut_off(struct waiter *waiter, uint64_t time_ns);
// The ticks of the present phase up to `time_ns`, which the caller must account for.
uint64_t waiter_take_ticks(struct waiter *waiter, uint64_t time_ns);
// Sends the wait that it is in at that time, if it is long, as one that goes on.
void waiter_send_unfinished(struct waiter *waiter, uint64_t time_ns);
// Counts its time up to then as lost.
void waiter_lose_time(struct waiter *waiter, uint64_t time_ns);

// Whether it is in a wait that was long at `time_ns`, and has no reading that holds at `known_ns`.
bool waiter_lacks_reading(const struct waiter *waiter, uint64_t time_ns, uint64_t known_ns,
                          uint32_t epoch);

static inline bool waiter_may_be_blocked(const struct waiter *waiter) {
  return waiter->phase == PHASE_BLOCKED || waiter->phase == PHASE_UNKNOWN;
}

// Where a sample found it running.
void waiter_ran_in(struct waiter *waiter, struct held_stack stack);
// Reads the kernel's count of its time in a run queue, where wake-ups are not reported.
void waiter_read_delay(struct waiter *waiter);

// Tells the client of the wait that was read. Returns 0, -ENOBUFS if the client has no room, or
// -EBUSY if the wait must stay closed for now.
int waiter_open_wait(struct waiter *waiter);
void waiter_close_wait(struct waiter *waiter);
