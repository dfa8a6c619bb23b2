#include "backends/probe/groups.h"

#include "backends/probe/earning.h"
#include "backends/probe/holds.h"
#include "backends/probe/links.h"
#include "base/clock.h"

enum {
  LEAST_ALARM_US = 500,
  CLOSING_ALARM_US = 250,
};

static uint64_t load(const uint64_t *shared) {
  return __atomic_load_n(shared, __ATOMIC_RELAXED);
}

static void charge(struct prober *prober, uint64_t now_ns) {
  const struct probe_control *control = prober->control;
  uint64_t elapsed_us = (now_ns - prober->ticked_ns) / NS_PER_US, total_ns = 0;
  for (size_t i = 0; i < ARRAY_SIZE(prober->groups); i++) {
    struct probe_group *group = &prober->groups[i];
    bool holds = i == PROBE_HOLD_GROUP;
    uint64_t cost_ns =
        load(holds ? &control->held_ns : &control->groups[i].cost_ns) - group->cost_ns;
    group->cost_ns += cost_ns;
    group->hits = load(holds ? &control->hold_asked : &control->groups[i].hits);
    group->recent_ns = group->recent_ns * 1000000 / (1000000 + elapsed_us) + cost_ns;
    if (group->state == PROBE_ARMED)
      group->armed_ns += now_ns - prober->ticked_ns;
    else if (group->is_suspended || (group->resumed_ns && group->state == PROBE_ARMING))
      group->suspended_ns += now_ns - prober->ticked_ns;
    total_ns += cost_ns;
  }
  probe_governor_charge(&prober->governor, total_ns, probe_earning_ns(prober, now_ns));
  prober->ticked_ns = now_ns;
}

// One that was put back has had its turn once it has used up the balance.
static uint32_t find_spent(const struct prober *prober) {
  uint64_t costs_ns[ARRAY_SIZE(prober->groups)] = {0};
  uint32_t spent = 0;
  for (size_t i = 0; prober->governor.balance_ns < 0 && i < ARRAY_SIZE(costs_ns); i++) {
    const struct probe_group *group = &prober->groups[i], *payer = group->leader ?: group;
    if (payer->policy == PROBE_GOVERNED && payer->resumed_ns &&
        prober->ticked_ns - payer->resumed_ns < NS_PER_S &&
        (costs_ns[payer - prober->groups] += group->cost_ns - group->resumed_cost_ns) >
            prober->governor.window_ns / 2)
      spent |= 1U << (payer - prober->groups);
  }
  return spent;
}

static void govern(struct prober *prober, uint64_t now_ns) {
  uint64_t recent_ns[ARRAY_SIZE(prober->groups)] = {0};
  struct probe_group *next = NULL;
  for (size_t i = 0; i < ARRAY_SIZE(recent_ns); i++) {
    struct probe_group *group = &prober->groups[i];
    const struct probe_group *payer = group->leader ?: group;
    group->is_suspended &= !group->leader && group->policy != PROBE_OFF;
    if (group->policy == PROBE_GOVERNED && !payer->is_suspended)
      recent_ns[payer - prober->groups] += group->recent_ns;
    if (group->is_suspended && group->state == PROBE_DISARMED &&
        (!next || group->resumed_ns < next->resumed_ns))
      next = group;
  }
  uint32_t chosen = probe_governor_choose(&prober->governor, recent_ns, ARRAY_SIZE(recent_ns)) |
                    find_spent(prober);
  bool is_on_trial = false;
  for (size_t i = 0; i < ARRAY_SIZE(recent_ns); i++) {
    prober->groups[i].is_suspended |= chosen >> i & 1;
    is_on_trial |= prober->groups[i].resumed_ns && prober->groups[i].state == PROBE_ARMING;
  }
  if (next && !is_on_trial && probe_governor_may_resume(&prober->governor)) {
    probe_governor_resume(&prober->governor);
    next->is_suspended = false;
    next->resumed_ns = now_ns;
    next->resumed_cost_ns = next->cost_ns;
    for (struct probe_group *group = prober->groups; group < prober->groups + PROBE_GROUPS; group++)
      if (group->leader == next)
        group->resumed_cost_ns = group->cost_ns;
  }
}

static bool is_in_place(const struct prober *prober, const struct probe_group *group) {
  for (const struct probe_group *other = prober->groups; other < prober->groups + PROBE_GROUPS;
       other++)
    if (other->leader == group && other->policy != PROBE_OFF && other->state != PROBE_ARMED)
      return false;
  return !group->unsettled_links;
}

static uint64_t cost_with_followers(const struct prober *prober, const struct probe_group *group) {
  uint64_t cost_ns = group->cost_ns;
  for (size_t i = 0; i < PROBE_GROUPS; i++)
    cost_ns += prober->groups[i].leader == group ? prober->groups[i].cost_ns : 0;
  return cost_ns;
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
                   cost_with_followers(prober, group) - group->closing_cost_ns <
                       probe_governor_closing_ns(&prober->governor) &&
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
  group->closing_cost_ns = cost_with_followers(prober, group);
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

// A group that begins to arm or disarm goes no further until its links have followed.
static bool step_all(struct prober *prober) {
  uint32_t moved = 0, waiting = 0;
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (size_t i = 0; i < ARRAY_SIZE(prober->groups); i++)
      if (!(waiting >> i & 1) && step(prober, i)) {
        enum probe_state state = prober->groups[i].state;
        has_moved = true;
        moved |= 1U << i;
        waiting |= (uint32_t)(state == PROBE_ARMING || state == PROBE_DISARMING) << i;
      }
  }
  return moved;
}

void probe_groups_tick(struct prober *prober, uint64_t now_ns) {
  charge(prober, now_ns);
  govern(prober, now_ns);
  // So a leader and its followers leave in one batch, and none waits for another's grace period.
  do
    probe_links_follow(prober);
  while (step_all(prober));
  set_alarms(prober);
  probe_holds_tick(prober, now_ns);
}

bool probe_groups_are_settled(const struct prober *prober) {
  for (size_t i = 0; i < ARRAY_SIZE(prober->groups); i++)
    if (prober->groups[i].unsettled_links && prober->groups[i].state != PROBE_DISARMING)
      return false;
  return true;
}
