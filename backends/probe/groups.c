#include "backends/probe/groups.h"

#include "backends/probe/links.h"
#include "base/clock.h"
#include "base/file.h"
#include <stdio.h>

// Limit: what hits may cost while a group that must go waits for calls to return. Past it: those
// calls are counted as lost.
#define LIMIT_PROBE_CLOSING_MS 20U
// Limit: a wait for a library's probes, at a command's start or with any slowdown allowed. Past it:
// first calls can be missed.
#define LIMIT_PROBE_HOLD_MS 2000U
// Limit: any other such wait, and their sum beyond a fifth of the allowed slowdown. Past it: the
// same.
#define LIMIT_PROBE_HOLDS_MS 100U

enum {
  LEAST_ALARM_US = 1000,
  CLOSING_ALARM_US = 500,
  CROWDING_READ_MS = 50,
};

static uint64_t load(const uint64_t *shared) {
  return __atomic_load_n(shared, __ATOMIC_RELAXED);
}

// On a machine with more to run than CPUs, a millisecond of probes delays the target by several.
static uint64_t share_of_cpu(struct prober *prober, uint64_t elapsed_ns, uint64_t now_ns) {
  char text[128];
  unsigned runnable;
  if (prober->mode->minds_crowding &&
      now_ns - prober->crowding_read_ns >= CROWDING_READ_MS * NS_PER_MS &&
      file_read_text(text, sizeof text, "/proc/loadavg") > 0 &&
      sscanf(text, "%*s %*s %*s %u", &runnable) == 1) { // NOLINT(cert-err34-c)
    uint64_t cpus = 0;
    for (size_t i = 0; i < ARRAY_SIZE(prober->source->target->cpus.words); i++)
      cpus += (uint64_t)__builtin_popcountll(prober->source->target->cpus.words[i]);
    uint64_t crowding = (uint64_t)(MAX(runnable, 1U) - 1) * 100 / MAX(cpus, 1U);
    prober->crowding = prober->crowding_read_ns ? (3 * prober->crowding + crowding) / 4 : crowding;
    prober->crowding_read_ns = now_ns;
  }
  return elapsed_ns * 100 / MAX(prober->crowding, 100U);
}

static void charge(struct prober *prober, uint64_t now_ns) {
  uint64_t elapsed_us = (now_ns - prober->ticked_ns) / NS_PER_US, total_ns = 0;
  for (size_t i = 0; i < PROBE_GROUPS; i++) {
    struct probe_group *group = &prober->groups[i];
    struct probe_group_control *control = &prober->control->groups[i];
    uint64_t cost_ns = load(&control->cost_ns) - group->cost_ns;
    group->cost_ns += cost_ns;
    group->hits = load(&control->hits);
    group->recent_ns = group->recent_ns * 1000000 / (1000000 + elapsed_us) + cost_ns;
    if (group->state == PROBE_ARMED)
      group->armed_ns += now_ns - prober->ticked_ns;
    else if (group->is_suspended || (group->resumed_ns && group->state == PROBE_ARMING))
      group->suspended_ns += now_ns - prober->ticked_ns;
    total_ns += cost_ns;
  }
  prober->governed_ns += share_of_cpu(prober, now_ns - prober->ticked_ns, now_ns);
  prober->ticked_ns = now_ns;
  probe_governor_charge(&prober->governor, total_ns, prober->governed_ns);
}

static void govern(struct prober *prober, uint64_t now_ns) {
  uint64_t recent_ns[PROBE_GROUPS] = {0};
  struct probe_group *next = NULL;
  for (size_t i = 0; i < PROBE_GROUPS; i++) {
    struct probe_group *group = &prober->groups[i];
    const struct probe_group *payer = group->leader ?: group;
    group->is_suspended &= !group->leader;
    if (group->policy == PROBE_GOVERNED && !payer->is_suspended)
      recent_ns[payer - prober->groups] += group->recent_ns;
    if (group->is_suspended && group->state == PROBE_DISARMED &&
        (!next || group->resumed_ns < next->resumed_ns))
      next = group;
  }
  uint32_t chosen = probe_governor_choose(&prober->governor, recent_ns, PROBE_GROUPS);
  bool is_on_trial = false;
  for (size_t i = 0; i < PROBE_GROUPS; i++) {
    prober->groups[i].is_suspended |= chosen >> i & 1;
    is_on_trial |= prober->groups[i].resumed_ns && prober->groups[i].state == PROBE_ARMING;
  }
  if (next && !is_on_trial && probe_governor_may_resume(&prober->governor)) {
    next->is_suspended = false;
    next->resumed_ns = now_ns;
  }
}

static bool is_in_place(const struct prober *prober, const struct probe_group *group) {
  for (const struct probe_group *other = prober->groups; other < prober->groups + PROBE_GROUPS;
       other++)
    if (other->leader == group && other->policy != PROBE_OFF && other->state != PROBE_ARMED)
      return false;
  return !group->unsettled_links;
}

static enum probe_state next_state(const struct prober *prober, const struct probe_group *group,
                                   const struct probe_group_control *control) {
  bool is_wanted =
      !prober->is_stopping &&
      (group->policy == PROBE_ON || (group->policy == PROBE_GOVERNED && !group->is_suspended));
  if (group->leader)
    is_wanted = group->policy != PROBE_OFF && group->leader->state != PROBE_DISARMED &&
                group->leader->state != PROBE_DISARMING;
  switch (group->state) {
  case PROBE_DISARMED:
    return is_wanted ? PROBE_ARMING : PROBE_DISARMED;
  case PROBE_ARMING:
    return !is_wanted ? PROBE_DISARMING : is_in_place(prober, group) ? PROBE_ARMED : PROBE_ARMING;
  case PROBE_ARMED:
    return is_wanted ? PROBE_ARMED : PROBE_CLOSING;
  case PROBE_CLOSING:
    return !prober->is_stopping && control->open_count > 0 &&
                   group->cost_ns - group->closing_cost_ns < LIMIT_PROBE_CLOSING_MS * NS_PER_MS &&
                   !probe_governor_may_resume(&prober->governor)
               ? PROBE_CLOSING
               : PROBE_DISARMING;
  default:
    return group->unsettled_links ? PROBE_DISARMING : PROBE_DISARMED;
  }
}

// Returns whether it moved.
static bool step(struct prober *prober, size_t index) {
  struct probe_group *group = &prober->groups[index];
  struct probe_group_control unshared = {0};
  struct probe_group_control *control =
      index < PROBE_GROUPS ? &prober->control->groups[index] : &unshared;
  enum probe_state state = next_state(prober, group, control);
  if (state == group->state)
    return false;
  if (state == PROBE_ARMED)
    control->open_count = 0;
  control->is_closing = state == PROBE_CLOSING;
  if (state == PROBE_ARMED || group->state == PROBE_CLOSING) {
    group->epoch_ns = clock_now_ns();
    __atomic_fetch_add(&control->epoch, 1, __ATOMIC_SEQ_CST);
  }
  group->state = state;
  group->changed_ns = prober->ticked_ns;
  group->closing_cost_ns = group->cost_ns;
  prober->has_changes |= state == PROBE_ARMING || state == PROBE_DISARMING;
  return true;
}

static void set_alarms(struct prober *prober) {
  uint64_t spare_ns = (uint64_t)MAX(prober->governor.balance_ns, 0) / 4;
  for (size_t i = 0; i < PROBE_GROUPS; i++) {
    const struct probe_group *group = &prober->groups[i];
    prober->control->groups[i].alarm_ns =
        group->state == PROBE_DISARMING ? UINT64_MAX
        : group->state == PROBE_CLOSING
            ? group->cost_ns + CLOSING_ALARM_US * NS_PER_US
            : group->cost_ns + MAX(spare_ns, LEAST_ALARM_US * NS_PER_US);
  }
}

// The loader calls twice for the libraries that a command starts with. That is part of starting it.
static void set_hold_limit(struct prober *prober, uint64_t now_ns) {
  struct probe_control *control = prober->control;
  bool is_starting = prober->source->target->at_exec && control->hold_granted <= 2 &&
                     load(&control->missed_holds) <= 2;
  bool is_free = is_starting || prober->governor.slowdown_ppm == PROBE_NO_LIMIT_PPM;
  uint64_t most_ns = (is_free ? LIMIT_PROBE_HOLD_MS : LIMIT_PROBE_HOLDS_MS) * NS_PER_MS;
  if (is_free)
    prober->free_held_ns = load(&control->held_ns);
  control->hold_limit_ns = prober->is_stopping ? 0 : most_ns;
  control->held_limit_ns =
      prober->free_held_ns + most_ns +
      probe_governor_income_ns(&prober->governor, now_ns - prober->start_ns) / 3;
}

void probe_groups_tick(struct prober *prober, uint64_t now_ns) {
  charge(prober, now_ns);
  govern(prober, now_ns);
  for (bool has_moved = true; has_moved;) {
    probe_links_follow(prober);
    has_moved = false;
    for (size_t i = 0; i < ARRAY_SIZE(prober->groups); i++)
      has_moved |= step(prober, i);
  }
  set_alarms(prober);
  set_hold_limit(prober, now_ns);
}

bool probe_groups_are_settled(const struct prober *prober) {
  for (size_t i = 0; i < ARRAY_SIZE(prober->groups); i++)
    if (prober->groups[i].unsettled_links && prober->groups[i].state != PROBE_DISARMING)
      return false;
  return true;
}
