#include "loop/timer.h"

#include "base/clock.h"

static struct list due = LIST_INITIALIZER(due);         // in order of arrival
static struct list waiting = LIST_INITIALIZER(waiting); // in order of time

static struct loop_timer *timer_of(struct list *link) {
  return CONTAINER_OF(link, struct loop_timer, link);
}

void loop_timer_set(struct loop_timer *timer, uint64_t time_ns,
                    void (*fired)(struct loop_timer *timer)) {
  timer->fired = fired;
  if (list_is_linked(&timer->link) && timer->time_ns == time_ns)
    return;
  list_remove(&timer->link);
  timer->time_ns = time_ns;
  if (!time_ns) {
    list_append(&due, &timer->link);
    return;
  }
  // The timers that are set often are the short ones, so the search is short too.
  struct list *later = waiting.next;
  while (later != &waiting && timer_of(later)->time_ns <= time_ns)
    later = later->next;
  list_append(later, &timer->link);
}

void loop_timer_set_in_ms(struct loop_timer *timer, uint64_t delay_ms,
                          void (*fired)(struct loop_timer *timer)) {
  loop_timer_set(timer, clock_now_ns() + delay_ms * NS_PER_MS, fired);
}

void loop_timer_stop(struct loop_timer *timer) {
  list_remove(&timer->link);
}

uint64_t loop_timers_next_ns(void) {
  if (!list_is_empty(&due))
    return 0;
  return list_is_empty(&waiting) ? UINT64_MAX : timer_of(waiting.next)->time_ns;
}

void loop_timers_run(uint64_t now_ns, void (*before_each)(void)) {
  while (!list_is_empty(&waiting) && timer_of(waiting.next)->time_ns <= now_ns) {
    struct list *link = waiting.next;
    list_remove(link);
    list_append(&due, link);
  }
  static struct list end_of_turn;
  list_append(&due, &end_of_turn);
  while (due.next != &end_of_turn) {
    struct loop_timer *timer = timer_of(due.next);
    list_remove(&timer->link);
    before_each();
    timer->fired(timer);
  }
  list_remove(&end_of_turn);
}
