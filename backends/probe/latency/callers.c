#include "backends/probe/latency/callers.h"

#include "backends/probe/latency/search.h"
#include "base/clock.h"
#include "profile/pipeline.h"

enum {
  BUSY_MS = 1, // of a second, for a group of returns
  WATCHED_CALLS = 100,
  WATCH_MS = 2,
};

static uint64_t caller_cookie(const struct latency *latency, uint64_t number) {
  return number | SITE_IN_CALLER | (latency->functions[number].is_go ? SITE_IS_GO : 0U);
}

void latency_learn_caller(struct latency *latency, const struct probe_note *note,
                          const struct sample_header *header) {
  struct prober *prober = &latency->prober;
  uint64_t address = note->words[NOTE_RETURN_ADDRESS], number = note->words[NOTE_NUMBER];
  struct timed_function *function = &latency->functions[number];
  const struct thread *thread = tracker_thread(prober->source->tracker, header->pid, header->tid);
  const struct region *region = thread ? address_space_find(thread->process->space, address) : NULL;
  const struct module *module = region && !region->is_anonymous ? region->module : NULL;
  struct probe_file *file = module ? table_get(&prober->files, (module->same ?: module)->id) : NULL;
  uint64_t offset = file ? address - region->unwind.start + region->offset : 0;
  uint64_t key = file ? latency_caller_key(file, offset, number) : 0;
  if (prober->is_stopping || (file && table_get(&latency->callers, key)))
    return;
  if (function->callers >= CALLERS_WATCHED)
    function->callers = CALLERS_OPEN;
  // With no limit the return instructions keep their probes, and this one would only add its cost.
  bool is_of_use = note->words[NOTE_ENTRY_PC] || prober->governor.slowdown_ppm < PROBE_NO_LIMIT_PPM;
  if (file && is_of_use && function->caller_count++ < LIMIT_LATENCY_CALLERS &&
      table_put(&latency->callers, key, file) == 0)
    latency_search(
        file, NULL,
        &(struct sites_request){.caller_cookie = caller_cookie(latency, number), offset});
}

static void seek_callers(struct latency *latency, uint64_t number) {
  struct timed_function *function = &latency->functions[number];
  function->callers = function->file ? CALLERS_SOUGHT : CALLERS_OPEN;
  function->watched_begun = latency->counts[number].begun;
  latency->counts[number].learns_callers = !function->file;
  if (function->file &&
      latency_search(function->file, NULL,
                     &(struct sites_request){.caller_cookie = caller_cookie(latency, number),
                                             .callee_address = function->address}) < 0)
    function->callers = CALLERS_OPEN;
}

static void follow_callers(struct latency *latency, uint64_t number, bool is_busy) {
  struct timed_function *function = &latency->functions[number];
  struct prober *prober = &latency->prober;
  uint64_t begun = latency->counts[number].begun;
  if (function->callers == CALLERS_UNSOUGHT && is_busy)
    seek_callers(latency, number);
  if (function->callers < CALLERS_WATCHED || function->is_covered)
    return;
  function->is_covered = prober->is_settled && !latency->search_count &&
                         begun - function->watched_begun >= WATCHED_CALLS;
  if (function->is_covered && function->callers == CALLERS_WATCHED)
    function->callers = CALLERS_PROVEN;
  else if (!function->is_covered && is_busy)
    prober->source->next_read_ns = clock_now_ns() + WATCH_MS * NS_PER_MS;
}

// A function that only its own file's direct calls reach can do without its returns. For another, a
// new caller's first calls would be lost, so they go only when the governor must take something.
void latency_move_returns(struct latency *latency) {
  struct prober *prober = &latency->prober;
  // Each perf event takes the kernel a twentieth of a second to close.
  if (ARCH_HAS_LINK_REGISTER || prober->load.attach_type != UPROBE_BY_LINK)
    return;
  for (uint64_t first = 0; first < MIN(latency->settings.function_count, (uint64_t)LATENCY_GROUPS);
       first++) {
    struct probe_group *group = &prober->groups[latency_return_group(first)];
    bool are_covered = true, are_proven = true, has_any = false;
    for (uint64_t number = first; number < latency->settings.function_count;
         number += LATENCY_GROUPS) {
      const struct timed_function *function = &latency->functions[number];
      if (!function->copy_count)
        continue;
      follow_callers(latency, number, group->recent_ns > BUSY_MS * NS_PER_MS);
      has_any = true;
      are_covered &= function->is_covered;
      are_proven &= function->callers == CALLERS_PROVEN && function->copy_count == 1;
    }
    // Once calls are only sampled, the budget is better spent on more of them.
    bool is_sampled = prober->groups[latency_group(first)].suspended_ns;
    enum probe_policy policy =
        has_any && (are_proven || (are_covered && is_sampled)) ? PROBE_OFF : PROBE_GOVERNED;
    if (policy != group->policy)
      source_wake(prober->source);
    group->policy = policy;
    group->leader = has_any && are_covered ? NULL : &prober->groups[latency_group(first)];
  }
}
