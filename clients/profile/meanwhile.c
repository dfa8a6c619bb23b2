#include "profile/meanwhile.h"

#include "base/array.h"

// Limit: samples and frames visited to tell what wakers were doing. Past it: later waits go
// without.
#define LIMIT_MEANWHILE_STEPS 50000000U

enum {
  LEAST_SLOTS = 4, // in a wait
  STATES_COUNTED = 8,
};

struct timed_row {
  uint32_t task, slot, row;
  uint64_t reach_ns; // the latest end of this row and the task's earlier ones
};

static int compare_rows(const void *left, const void *right) {
  const struct timed_row *a = left, *b = right;
  return (a->task > b->task) - (a->task < b->task)
             ?: (a->slot > b->slot) - (a->slot < b->slot) ?: (a->row > b->row) - (a->row < b->row);
}

void meanwhile_init(struct meanwhile *meanwhile, const struct wait_groups *groups) {
  const struct profile *profile = groups->profile;
  struct profile_sizes sizes = profile_sizes(profile);
  AUTO_FREE bool *wakes = calloc(sizes.threads + (size_t)1, sizeof *wakes);
  struct timed_row *rows = calloc(sizes.samples + (size_t)1, sizeof *rows);
  *meanwhile = (struct meanwhile){groups, rows, .failed = !rows || !wakes};
  if (!rows || !wakes)
    return;
  for (size_t i = 0; i < profile_waits(profile)->count; i++)
    if (groups->waits[i].waker_thread != PROFILE_NONE)
      wakes[groups->tasks[groups->waits[i].waker_thread]] = true;
  size_t count = 0;
  for (uint32_t i = 0; i < sizes.samples; i++) {
    struct timed_sample timed = profile_timed_sample(profile, i);
    uint32_t task = groups->tasks[timed.sample.thread];
    if (wakes[task])
      rows[count++] =
          (struct timed_row){task, timed.sample.slot, i, timed.at_ns + timed.sample.time_ns};
  }
  qsort(rows, meanwhile->row_count = count, sizeof *rows, compare_rows);
  for (size_t i = 1; i < count; i++)
    if (rows[i].task == rows[i - 1].task)
      rows[i].reach_ns = MAX(rows[i].reach_ns, rows[i - 1].reach_ns);
}

void meanwhile_free(struct meanwhile *meanwhile) {
  free(meanwhile->rows);
  free(meanwhile->parts);
}

void meanwhile_add(struct meanwhile *meanwhile, const struct profile_wait *wait) {
  const struct profile *profile = meanwhile->groups->profile;
  const struct profile_info *info = profile_info(profile);
  if (wait->waker_thread == PROFILE_NONE || wait->duration_ns / LEAST_SLOTS < info->slot_ns)
    return;
  uint32_t task = meanwhile->groups->tasks[wait->waker_thread];
  struct time_range range = profile_wait_range(info, wait);
  const struct timed_row *rows = meanwhile->rows;
  size_t at = 0;
  for (size_t high = meanwhile->row_count; at < high;) {
    size_t middle = (at + high) / 2;
    if (rows[middle].task < task ||
        (rows[middle].task == task && rows[middle].reach_ns < range.from_ns))
      at = middle + 1;
    else
      high = middle;
  }
  size_t before = meanwhile->count;
  for (; at < meanwhile->row_count && rows[at].task == task; at++) {
    struct timed_sample timed = profile_timed_sample(profile, rows[at].row);
    if (timed.at_ns >= range.to_ns)
      return;
    meanwhile->failed |=
        ARRAY_RESERVE(meanwhile->parts, meanwhile->capacity, meanwhile->count + 1) < 0;
    if (meanwhile->failed || ++meanwhile->steps > LIMIT_MEANWHILE_STEPS ||
        !profile_rows_fit(meanwhile->count)) {
      meanwhile->count = before;
      return;
    }
    if (timed_sample_clip(&timed, range.from_ns, range.to_ns))
      meanwhile->parts[meanwhile->count++] =
          (struct meanwhile_part){rows[at].row, timed.sample.count, timed.sample.time_ns};
  }
}

// The nearest caller that is another place in the program.
static uint32_t outer_site(const struct wait_groups *groups, uint32_t stack, uint64_t *steps) {
  uint64_t site = groups->sites[stack];
  for (; stack != PROFILE_NONE && groups->sites[stack] == site; ++*steps)
    stack = profile_stack(groups->profile, stack).caller;
  return stack;
}

static const char *commonest_state(const struct meanwhile *meanwhile) {
  struct {
    const char *name;
    uint64_t time_ns;
  } states[STATES_COUNTED] = {0};
  size_t best = 0;
  for (size_t i = 0; i < meanwhile->count; i++) {
    const char *name = profile_sample(meanwhile->groups->profile, meanwhile->parts[i].row)->state;
    size_t at = 0;
    while (at + 1 < STATES_COUNTED && states[at].name && states[at].name != name)
      at++;
    states[at].name = name;
    states[at].time_ns += meanwhile->parts[i].time_ns;
    best = states[at].time_ns > states[best].time_ns ? at : best;
  }
  return states[best].name ?: "";
}

struct meanwhile_summary meanwhile_summarize(struct meanwhile *meanwhile) {
  const struct wait_groups *groups = meanwhile->groups;
  const struct meanwhile_part *parts = meanwhile->parts;
  struct meanwhile_summary summary = {PROFILE_NONE, commonest_state(meanwhile)};
  CLEANUP(table_free) struct table times = {0}; // by site, microseconds plus one
  uintptr_t total_us = 0, least_us = UINTPTR_MAX;
  for (size_t i = 0; i < meanwhile->count; i++) {
    uintptr_t time_us = (uintptr_t)(parts[i].time_ns / 1000);
    total_us += time_us;
    summary.count += parts[i].count;
    for (uint32_t stack = profile_sample(groups->profile, parts[i].row)->stack;
         stack != PROFILE_NONE; stack = outer_site(groups, stack, &meanwhile->steps)) {
      uintptr_t sum = (uintptr_t)table_get(&times, groups->sites[stack]) ?: 1;
      meanwhile->failed |=
          table_put(&times, groups->sites[stack], (void *)(sum + time_us ?: sum)) < 0;
    }
    if (meanwhile->failed || meanwhile->steps > LIMIT_MEANWHILE_STEPS)
      return summary;
  }
  // The sites that have over half of the time lie on one path. Of equal ones, the innermost is
  // met first.
  for (size_t i = 0; i < meanwhile->count; i++)
    for (uint32_t stack = profile_sample(groups->profile, parts[i].row)->stack;
         stack != PROFILE_NONE; stack = outer_site(groups, stack, &meanwhile->steps)) {
      uintptr_t time_us = (uintptr_t)table_get(&times, groups->sites[stack]) - 1;
      if (time_us > total_us / 2 && time_us < least_us) {
        least_us = time_us;
        summary.stack = stack;
        summary.share = (double)time_us / (double)total_us;
      }
    }
  return summary;
}
