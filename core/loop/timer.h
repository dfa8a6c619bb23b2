// Callbacks that run once, at a time. The earliest one is the timeout of the wait on the ring, so
// an agent with no timers never wakes.
#pragma once

#include "base/list.h"

// Zeroed is stopped.
struct loop_timer {
  struct list link;
  uint64_t time_ns;
  void (*fired)(struct loop_timer *timer);
};

// `time_ns` is on CLOCK_MONOTONIC; 0 means as soon as the running callbacks are done. A timer set
// by a timer waits for the next turn, so one that keeps setting itself starves nobody.
void loop_timer_set(struct loop_timer *timer, uint64_t time_ns,
                    void (*fired)(struct loop_timer *timer));
void loop_timer_set_in_ms(struct loop_timer *timer, uint64_t delay_ms,
                          void (*fired)(struct loop_timer *timer));
void loop_timer_stop(struct loop_timer *timer);

// For the loop itself. With no timer set, the next time is UINT64_MAX.
uint64_t loop_timers_next_ns(void);
void loop_timers_run(uint64_t now_ns, void (*before_each)(void));
