#include "profile/wait_table.h"

#include "base/array.h"
#include "profile/memory_limit.h"
#include <errno.h>

// Limit: long waits in a profile; less where memory is short. Past it: the commonest stacks lose
// their shortest, which are counted.
#define LIMIT_PROFILE_WAITS (1024 * 1024U)

void wait_table_clear(struct wait_table *table) {
  free(table->rows);
  table_free(&table->unfinished);
  *table = (struct wait_table){0};
}

static int note_if_unfinished(struct wait_table *table, size_t index) {
  const struct profile_wait *wait = &table->rows[index];
  if (wait->key && (wait->flags & WAIT_IS_UNFINISHED))
    return table_put(&table->unfinished, wait->key, (void *)(index + 1));
  table_remove(&table->unfinished, wait->key);
  return 0;
}

int wait_table_add(struct wait_table *table, const struct profile_wait *wait) {
  uintptr_t earlier = (uintptr_t)table_get(&table->unfinished, wait->key);
  if (earlier) {
    table->rows[earlier - 1] = *wait;
    return note_if_unfinished(table, earlier - 1);
  }
  bool is_full = table->count >= (size_t)LIMIT_PROFILE_WAITS || !profile_rows_fit(table->count);
  if ((is_full && wait_table_thin(table, table->count / 2) < 0) ||
      ARRAY_RESERVE(table->rows, table->capacity, table->count + 1) < 0)
    return -ENOMEM;
  table->rows[table->count] = *wait;
  return note_if_unfinished(table, table->count++);
}

struct standing {
  uint64_t duration_ns;
  uint32_t tier, index;
};

static int by_tier_and_length(const void *left, const void *right) {
  const struct standing *a = left, *b = right;
  return (a->tier > b->tier) - (a->tier < b->tier)
             ?: (a->duration_ns < b->duration_ns) - (a->duration_ns > b->duration_ns)
             ?: (a->index > b->index) - (a->index < b->index);
}

int wait_table_thin(struct wait_table *table, size_t most) {
  size_t count = table->count;
  if (count <= most)
    return 0;
  AUTO_FREE struct standing *standings = calloc(count, sizeof *standings);
  AUTO_FREE bool *stays = calloc(count, sizeof *stays);
  if (!standings || !stays)
    return -ENOMEM;
  // A tier is first a stack, and then a wait's place among those of its stack.
  for (uint32_t i = 0; i < count; i++)
    standings[i] = (struct standing){table->rows[i].duration_ns, table->rows[i].stack, i};
  qsort(standings, count, sizeof *standings, by_tier_and_length);
  for (size_t i = 0, first = 0; i < count; i++) {
    if (standings[i].tier != table->rows[standings[first].index].stack)
      first = i;
    standings[i].tier = (uint32_t)(i - first);
  }
  qsort(standings, count, sizeof *standings, by_tier_and_length);
  for (size_t i = 0; i < most; i++)
    stays[standings[i].index] = true;

  table_free(&table->unfinished);
  table->dropped += count - most;
  table->count = 0;
  int result = 0;
  for (size_t i = 0; i < count; i++)
    if (stays[i]) {
      table->rows[table->count] = table->rows[i];
      result = note_if_unfinished(table, table->count++) ?: result;
    }
  return result;
}

void profile_wait_set_codes(struct profile_wait *wait, uint64_t state, uint64_t cause,
                            uint64_t flags) {
  wait->state =
      (uint8_t)(state <= _sonde_ThreadState_MAX ? state : sonde_ThreadState_THREAD_WAITING);
  wait->cause = (uint8_t)(cause <= _sonde_WaitCause_MAX ? cause : 0);
  wait->flags = flags & WAIT_ALL_FLAGS;
}

uint64_t profile_wait_end(const struct profile_wait *wait) {
  return wait->start_unix_ns + MIN(wait->duration_ns, UINT64_MAX - wait->start_unix_ns);
}

bool profile_wait_overlaps(const struct profile_wait *wait, uint64_t from_ns, uint64_t to_ns) {
  uint64_t end_ns = profile_wait_end(wait);
  return wait->start_unix_ns < to_ns && (end_ns > from_ns || from_ns - end_ns < wait->runnable_ns);
}

const char *thread_state_name(sonde_ThreadState state) {
  static const char *const names[_sonde_ThreadState_ARRAYSIZE] = {
      [sonde_ThreadState_THREAD_RUNNING] = "running",
      [sonde_ThreadState_THREAD_RUNNABLE] = "runnable",
      [sonde_ThreadState_THREAD_SLEEPING] = "sleeping",
      [sonde_ThreadState_THREAD_DISK_WAIT] = "disk wait",
      [sonde_ThreadState_THREAD_STOPPED] = "stopped",
      [sonde_ThreadState_THREAD_WAITING] = "waiting",
      [sonde_ThreadState_THREAD_IN_KERNEL] = "in kernel",
  };
  return names[state];
}

const char *wait_cause_name(sonde_WaitCause cause) {
  static const char *const names[_sonde_WaitCause_ARRAYSIZE] = {
      [sonde_WaitCause_WAIT_CAUSE_UNKNOWN] = "unknown",
      [sonde_WaitCause_WAIT_CAUSE_THREAD] = "thread",
      [sonde_WaitCause_WAIT_CAUSE_OUTSIDE] = "outside",
      [sonde_WaitCause_WAIT_CAUSE_INTERRUPT] = "interrupt",
      [sonde_WaitCause_WAIT_CAUSE_TIMER] = "timer",
      [sonde_WaitCause_WAIT_CAUSE_THROTTLING] = "throttling",
      [sonde_WaitCause_WAIT_CAUSE_BUSY_CPU] = "busy_cpu",
  };
  return names[cause];
}
