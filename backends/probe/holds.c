#include "backends/probe/holds.h"

#include "base/clock.h"
#include <signal.h>

// Limit: a wait for a library's probes, at a command's start or with any slowdown allowed. Past it:
// first calls can be missed.
#define LIMIT_PROBE_HOLD_MS 2000U
// Limit: a command's start, while a named function is still to be found. Past it: waits for
// libraries count as slowdown.
#define LIMIT_PROBE_STARTING_MS 250U
// Limit: calls of dlopen in that time. Past it: the same.
#define LIMIT_PROBE_STARTING_LOADS 8U

static uint32_t command_pid(const struct prober *prober) {
  const struct target *target = prober->source->target;
  return target->at_exec ? target->processes[0].pid : 0;
}

uint64_t probe_holds_cookie(const struct prober *prober, uint32_t pid) {
  return pid == command_pid(prober) ? PROBE_COMMAND_COOKIE : 0;
}

struct probe_holds_seen probe_holds_look(const struct prober *prober) {
  return (struct probe_holds_seen){
      __atomic_load_n(&prober->control->hold_asked, __ATOMIC_ACQUIRE),
      __atomic_load_n(&prober->control->missed_holds, __ATOMIC_ACQUIRE)};
}

static bool is_stopped(const struct prober *prober) {
  return __atomic_load_n(&prober->control->stop_number, __ATOMIC_ACQUIRE) != prober->continued;
}

static void follow_stop(struct prober *prober, uint64_t now_ns) {
  if (!is_stopped(prober))
    return;
  bool has_probes = prober->control->stop_number <= prober->released.number;
  prober->stopped_ns = prober->stopped_ns ?: now_ns;
  uint64_t due_ns = prober->stopped_ns + LIMIT_PROBE_HOLD_MS * NS_PER_MS;
  if (!has_probes && now_ns < due_ns && !prober->is_stopping) {
    prober->source->next_read_ns = MIN(prober->source->next_read_ns ?: due_ns, due_ns);
    return;
  }
  __atomic_fetch_add(&prober->control->missed_holds, !has_probes, __ATOMIC_RELEASE);
  prober->continued = prober->control->stop_number;
  prober->stopped_ns = 0;
  kill((pid_t)command_pid(prober), SIGCONT);
}

void probe_holds_release(struct prober *prober, struct probe_holds_seen seen) {
  prober->released = seen;
  __atomic_store_n(&prober->control->hold_granted, seen.number, __ATOMIC_RELEASE);
  follow_stop(prober, clock_now_ns());
}

bool probe_holds_command(const struct prober *prober) {
  return command_pid(prober) && (!prober->has_settled || is_stopped(prober));
}

void probe_holds_tick(struct prober *prober, uint64_t now_ns) {
  struct probe_control *control = prober->control;
  const struct probe_governor *governor = &prober->governor;
  follow_stop(prober, now_ns);
  // An agent can always continue a process of its own user, whatever capabilities it has given up.
  if (!prober->has_settled)
    control->stoppable_user = geteuid();
  bool is_unlimited = governor->slowdown_ppm == PROBE_NO_LIMIT_PPM;
  control->hold_limit_ns = prober->is_stopping ? 0 : LIMIT_PROBE_HOLD_MS * NS_PER_MS;
  bool is_starting = prober->awaits == PROBE_AWAITS_FUNCTION &&
                     governor->elapsed_ns < LIMIT_PROBE_STARTING_MS * NS_PER_MS;
  control->starting_calls =
      (uint64_t)PROBE_LOADER_CALLS * (is_starting ? 1 + LIMIT_PROBE_STARTING_LOADS : 1);
  // Some of the balance is left for the calls that the wait is for.
  uint64_t spare_ns = is_unlimited ? control->hold_limit_ns
                      : prober->awaits == PROBE_AWAITS_NOTHING
                          ? 0
                          : (uint64_t)MAX(governor->balance_ns, 0) * 3 / 4;
  control->held_limit_ns = prober->groups[PROBE_HOLD_GROUP].cost_ns + spare_ns;
}
