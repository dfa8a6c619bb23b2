#include "backends/probe/earning.h"

#include "backends/probe/holds.h"
#include "backends/probe/links.h"
#include "base/clock.h"
#include "base/file.h"
#include "process/usage.h"
#include <stdio.h>

// Limit: processes whose age and CPU time raise the budget of probes. Past it: the target is taken
// to be busy.
#define LIMIT_PROBE_TIMED_PROCESSES 16U

enum {
  READ_MS = 20,
};

// Runnable threads for each CPU, in hundredths.
static uint64_t read_crowding(const struct prober *prober) {
  char text[128];
  unsigned runnable;
  if (file_read_text(text, sizeof text, "/proc/loadavg") <= 0 ||
      sscanf(text, "%*s %*s %*s %u", &runnable) != 1) // NOLINT(cert-err34-c)
    return 0;
  uint64_t cpus = 0;
  for (size_t i = 0; i < ARRAY_SIZE(prober->source->target->cpus.words); i++)
    cpus += (uint64_t)__builtin_popcountll(prober->source->target->cpus.words[i]);
  return (uint64_t)(MAX(runnable, 1U) - 1) * 100 / MAX(cpus, 1U);
}

// Since the last call.
static uint64_t read_cpu_ns(struct prober *prober) {
  uint64_t total_ns = 0;
  TABLE_FOR_EACH (entry, &prober->processes) {
    struct probe_process *process = entry->value;
    uint64_t cpu_ns = MAX(clock_process_cpu_ns(process->pid), process->cpu_ns);
    total_ns += cpu_ns - (process->cpu_ns ?: cpu_ns);
    process->cpu_ns = cpu_ns;
  }
  return total_ns;
}

// The longest of any first thread, since the last call. Threads can be too many to read them all.
static uint64_t read_delay_ns(struct prober *prober) {
  uint64_t longest_ns = 0;
  TABLE_FOR_EACH (entry, &prober->processes) {
    struct probe_process *process = entry->value;
    uint64_t delay_ns =
        MAX(thread_usage_read(process->pid, process->pid).delay_ns, process->delay_ns);
    longest_ns = MAX(longest_ns, delay_ns - (process->delay_ns ?: delay_ns));
    process->delay_ns = delay_ns;
  }
  return longest_ns;
}

// With more to run than CPUs, a millisecond of probes delays the target by several, so time in
// which it waits for a CPU earns nothing. Time in which it sleeps does. A wait shows only once it
// has ended, and can then be longer than the time since the last reading.
static void read_waiting(struct prober *prober, uint64_t now_ns) {
  uint64_t elapsed_ns = prober->crowding_read_ns ? now_ns - prober->crowding_read_ns : 0;
  uint64_t crowding = read_crowding(prober);
  prober->crowding = prober->crowding_read_ns ? (3 * prober->crowding + crowding) / 4 : crowding;
  prober->crowding_read_ns = now_ns;
  crowding = MAX(prober->crowding, 100U);
  if (prober->processes.count > LIMIT_PROBE_TIMED_PROCESSES) {
    prober->guessed_delay_ns =
        MAX(prober->guessed_delay_ns, prober->delay_ns) + elapsed_ns - elapsed_ns * 100 / crowding;
    return;
  }
  uint64_t running_ns = MIN(read_cpu_ns(prober), elapsed_ns);
  // While one thread waits, others may run.
  uint64_t delay_ns = read_delay_ns(prober);
  if (running_ns * 2 > elapsed_ns)
    delay_ns = MIN(delay_ns, elapsed_ns - running_ns);
  prober->delay_ns += delay_ns;
  prober->guessed_delay_ns += MIN(running_ns * (crowding - 100) / 100, elapsed_ns - running_ns);
}

uint64_t probe_earning_ns(struct prober *prober, uint64_t now_ns) {
  if (prober->mode->minds_crowding && now_ns - prober->crowding_read_ns >= READ_MS * NS_PER_MS)
    read_waiting(prober, now_ns);
  uint64_t elapsed_ns = now_ns - prober->ticked_ns;
  uint64_t waited_ns =
      MIN(MAX(prober->delay_ns, prober->guessed_delay_ns) - prober->unearned_ns, elapsed_ns);
  prober->unearned_ns += waited_ns;
  return probe_holds_command(prober) ? 0 : elapsed_ns - waited_ns;
}

uint64_t probe_target_age_ns(const struct prober *prober) {
  uint64_t now_ns = clock_read_ns(CLOCK_BOOTTIME), start_ns = now_ns;
  size_t count = 0;
  TABLE_FOR_EACH (entry, &prober->processes) {
    const struct probe_process *process = entry->value;
    struct proc_stat stat;
    if (prober->source->target->at_exec || count++ == LIMIT_PROBE_TIMED_PROCESSES)
      break;
    if (proc_thread_stat_read(process->pid, process->pid, &stat) == 0)
      start_ns = MIN(start_ns, stat.start_boot_ns);
  }
  return now_ns - start_ns;
}
