#include "heap/gaps.h"

#include "base/clock.h"

// A window is measured in the time that its probe hits took, which a wait for a CPU does not
// change.
enum {
  NEAR_MS = 24, // of a long window, so much at either end stands for the gap there
  STARTING_MS = 4,
  TAIL_PART = 8, // the last part of that only watches for frees
};
// The true cost of a hit, over the agent's figure for it.
#define LEAST_COST 0.6
#define MOST_COST 1.6
// Where hits take most of the time, subtraction cannot tell what is left for the program's own
// work. These are the least that is then assumed: 2 ns beside a hit of 10 us is a bare loop.
#define FLOOR_OF_LEAST_WORK 0.0002
#define FLOOR_OF_LIKELY_WORK 0.05
#define FLOOR_OF_MOST_WORK 0.4

// The CPU time of the program's own work in a window, over that of the probes.
struct own_work {
  double least, likely, most;
};

static double cpu_between(uint64_t from_cpu_ns, uint64_t to_cpu_ns, uint64_t elapsed_ns) {
  return (double)(from_cpu_ns && to_cpu_ns >= from_cpu_ns ? to_cpu_ns - from_cpu_ns : elapsed_ns);
}

// A running thread's CPU time can be a tick behind, and the time between close hits makes up for
// it.
static struct own_work own_work_of(const sonde_HeapWindow *window, double least_pace) {
  // Hits cannot have cost more than the time that they took.
  double cost = least_pace > 0 ? MIN(least_pace, 1) : 1;
  double probe_ns = (double)MAX(window->probe_ns, 1U),
         active = (double)window->active_ns / probe_ns;
  double all =
      cpu_between(window->start_cpu_ns, window->end_cpu_ns, window->end_ns - window->start_ns) /
      probe_ns;
  all = MAX(all, active);
  double likely = MAX(all - cost, FLOOR_OF_LIKELY_WORK);
  return (struct own_work){MAX(active - MOST_COST * cost, FLOOR_OF_LEAST_WORK), likely,
                           MAX(all - LEAST_COST * cost, FLOOR_OF_MOST_WORK)};
}

// The cores that the target kept busy in the gap before a window. The last gap is taken to be like
// the one before it.
static double cores_before(const struct heap_windows *windows, size_t index) {
  index = MIN(index, windows->count - 1);
  if (!index)
    return 1;
  const sonde_HeapWindow *before = &windows->all[index - 1], *after = &windows->all[index];
  uint64_t gap_ns = MAX(after->start_ns - before->end_ns, 1U);
  return cpu_between(before->end_cpu_ns, after->start_cpu_ns, gap_ns) / (double)gap_ns;
}

uint64_t heap_reach_back(const struct heap_windows *windows, size_t index,
                         const struct heap_process *process) {
  uint64_t start_ns = windows->all[index].start_ns;
  if (!index || process->born_ns >= start_ns)
    return start_ns;
  uint64_t gap_ns = windows->all[index - 1].end_ns;
  return process->born_ns > gap_ns ? process->born_ns : gap_ns + (start_ns - gap_ns) / 2;
}

uint64_t heap_reach_on(const struct heap_windows *windows, size_t index,
                       const struct heap_process *process, uint64_t end_ns) {
  uint64_t gap_ns = windows->all[index].end_ns;
  end_ns = MAX(MIN(end_ns, process->ended_ns), gap_ns);
  if (index + 1 == windows->count || end_ns < windows->all[index + 1].start_ns)
    return end_ns;
  const sonde_HeapWindow *next = &windows->all[index + 1];
  return next->end_ns ? gap_ns + (next->start_ns - gap_ns) / 2 : next->start_ns;
}

struct heap_reach heap_reach_of(const struct heap_observations *seen,
                                const struct heap_block *block, uint64_t end_ns) {
  uint64_t born_ns = block->born_ns;
  struct heap_reach reach = {.from_ns = born_ns,
                             .to_ns = born_ns,
                             .at_ns = born_ns,
                             .is_in_tail = block->window == PROFILE_NONE,
                             .watched_until_ns = born_ns};
  if (block->window == PROFILE_NONE)
    return reach;
  const struct heap_windows *windows = &seen->windows[block->calls];
  const sonde_HeapWindow *window = &windows->all[block->window];
  const struct heap_process *process = &seen->processes[block->process];
  bool has_gap_after = window->end_ns && process->ended_ns > window->end_ns;
  reach.watched_until_ns = has_gap_after ? window->end_ns : HEAP_NEVER;
  // The last window, if it stays open, has no figures. Its predecessor stands for the whole gap.
  if (!window->end_ns)
    return reach;

  uint64_t near_ns = MIN(window->probe_ns, NEAR_MS * NS_PER_MS);
  uint64_t first_ns = 0, last_ns = window->probe_ns - (has_gap_after ? near_ns / TAIL_PART : 0);
  reach.is_in_tail = block->probe_ns > last_ns;
  uint64_t open_ns = window->start_ns, from_ns = heap_reach_back(windows, block->window, process);
  uint64_t close_ns = window->end_ns,
           to_ns = heap_reach_on(windows, block->window, process, end_ns);
  struct own_work own = own_work_of(window, seen->least_pace);
  bool is_long = window->probe_ns > NEAR_MS * NS_PER_MS * 2;
  if (is_long && block->probe_ns <= near_ns) {
    last_ns = near_ns;
    to_ns = close_ns = open_ns;
  } else if (is_long) {
    // A long window ends because calls have become frequent, which its averages do not show.
    first_ns = window->probe_ns - near_ns;
    from_ns = open_ns = close_ns;
    own.least = FLOOR_OF_LEAST_WORK;
  }
  // The first calls of a program are like no later ones.
  if (!is_long && process->is_new_program && from_ns == open_ns)
    first_ns = MIN(window->probe_ns / 2, STARTING_MS * NS_PER_MS);
  double gaps_ns = (double)(open_ns - from_ns) * cores_before(windows, block->window) +
                   (double)(to_ns - close_ns) * cores_before(windows, block->window + 1);
  if (block->probe_ns <= first_ns || block->probe_ns > last_ns || gaps_ns <= 0)
    return reach;
  double ratio = gaps_ns / (double)(last_ns - first_ns);
  double place = (double)(block->probe_ns - first_ns) / (double)(last_ns - first_ns);
  reach.least = ratio / own.most;
  reach.likely = ratio / own.likely;
  reach.most = ratio / own.least;
  reach.from_ns = from_ns;
  reach.to_ns = to_ns;
  reach.at_ns = from_ns + (uint64_t)(place * (double)(to_ns - from_ns));
  return reach;
}

double heap_reach_share_by(const struct heap_reach *reach, uint64_t time_ns) {
  if (time_ns >= reach->to_ns || time_ns <= reach->from_ns)
    return time_ns >= reach->to_ns;
  return (double)(time_ns - reach->from_ns) / (double)(reach->to_ns - reach->from_ns);
}

double heap_probed_share(const struct heap_windows *windows, uint64_t end_ns) {
  if (!windows->count)
    return 0;
  uint64_t probed_ns = 0;
  end_ns = MAX(end_ns, windows->all[windows->count - 1].start_ns + 1);
  for (size_t i = 0; i < windows->count; i++)
    probed_ns += MIN(windows->all[i].end_ns ?: end_ns, end_ns) - windows->all[i].start_ns;
  return (double)probed_ns / (double)(end_ns - windows->all[0].start_ns);
}
