#include "profile/coverage.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/table.h"
#include "process/process_tree.h"
#include "process/reaper.h"

enum {
  YOUNG_MS = 100,     // it matters little if a process of this age was missed
  ORPHANS_SHARE = 50, // nor if orphans have one part in this many of the time
};

// The time of a process that has been reaped passes to its parent's count of its children's.
struct entry {
  uint32_t parent_pid;
  uint64_t start_boot_ns;
};

struct reading {
  struct cpu_account sum;
  struct table entries; // by pid, or by tid for a target of threads
  uint64_t boot_ns;     // when it began
  bool is_valid;
};

struct coverage {
  const struct target *target;
  struct process_tree *tree;
  size_t tid_index;
  struct reading earlier, latest;
  uint64_t sampled_ns, orphans_ns; // up to the earlier reading
};

struct coverage *coverage_new(const struct target *target) {
  struct coverage *coverage = calloc(1, sizeof *coverage);
  if (!coverage || !(coverage->tree = process_tree_of(target))) {
    free(coverage);
    return NULL;
  }
  coverage->target = target;
  return coverage;
}

static void reading_free(struct reading *reading) {
  TABLE_FOR_EACH (entry, &reading->entries)
    free(entry->value);
  table_free(&reading->entries);
}

void coverage_free(struct coverage *coverage) {
  if (!coverage)
    return;
  reading_free(&coverage->earlier);
  reading_free(&coverage->latest);
  process_tree_free(coverage->tree);
  free(coverage);
}

static void add_task(struct reading *reading, uint32_t id, const struct proc_stat *stat,
                     bool with_children) {
  struct entry *entry = malloc(sizeof *entry);
  if (!entry || table_get(&reading->entries, id) || table_put(&reading->entries, id, entry) < 0) {
    free(entry);
    return;
  }
  *entry = (struct entry){with_children ? stat->parent_pid : 0, stat->start_boot_ns};
  reading->sum.cpu_ns += stat->cpu_ns + (with_children ? stat->children_cpu_ns : 0);
  reading->sum.kernel_ns += stat->kernel_ns + (with_children ? stat->children_kernel_ns : 0);
}

static bool read_next_thread(struct coverage *coverage) {
  if (coverage->tid_index == coverage->target->tid_count) {
    coverage->tid_index = 0;
    return false;
  }
  uint32_t tid = coverage->target->tids[coverage->tid_index++];
  struct proc_stat stat;
  if (tid && proc_thread_stat_read(tid, tid, &stat) == 0)
    add_task(&coverage->latest, tid, &stat, false);
  return true;
}

// /proc no longer has a command that the agent itself started and has reaped.
static void add_reaped_command(struct coverage *coverage) {
  const struct target *target = coverage->target;
  const struct reaped_child *child =
      target->at_exec && target->inherit ? reaper_find_reaped(target->processes[0].pid) : NULL;
  if (child && table_get(&coverage->earlier.entries, child->pid))
    add_task(&coverage->latest, child->pid,
             &(struct proc_stat){.cpu_ns = child->cpu_ns, .kernel_ns = child->kernel_ns}, true);
}

static bool read_next_process(struct coverage *coverage) {
  uint32_t pid;
  struct proc_stat stat;
  enum listing_step step = process_tree_next(coverage->tree, &pid);
  if (step == LISTING_FOUND && proc_stat_read(pid, &stat) == 0)
    add_task(&coverage->latest, pid, &stat, coverage->target->inherit);
  if (step == LISTING_END)
    add_reaped_command(coverage);
  return step != LISTING_END;
}

// Only version 2 has these beside the perf controller.
static bool read_cgroup(int fd, struct cpu_account *account) {
  char text[512];
  if (file_read_text(text, sizeof text, "/proc/self/fd/%d/cpu.stat", fd) < 0)
    return false;
  const char *usage = strstr(text, "usage_usec "), *system = strstr(text, "system_usec ");
  if (usage && system)
    *account = (struct cpu_account){strtoull(strchr(usage, ' '), NULL, 10) * NS_PER_US,
                                    strtoull(strchr(system, ' '), NULL, 10) * NS_PER_US};
  return usage && system;
}

// The line begins "cpu", and the ticks of user code, of niced user code and of the kernel.
static bool read_machine(struct cpu_account *account) {
  char text[128], *at = text + strlen("cpu");
  if (file_read_text(text, sizeof text, "/proc/stat") < at - text)
    return false;
  uint64_t tick_ns = NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK);
  for (size_t i = 0; i < 3; i++) {
    account->kernel_ns = strtoull(at, &at, 10) * tick_ns;
    account->cpu_ns += account->kernel_ns;
  }
  return true;
}

bool coverage_read_next(struct coverage *coverage) {
  const struct target *target = coverage->target;
  struct reading *latest = &coverage->latest;
  if (target->kind == TARGET_TASKS) {
    if (!latest->is_valid)
      latest->boot_ns = clock_read_ns(CLOCK_BOOTTIME);
    latest->is_valid = true;
    return target->tid_count ? read_next_thread(coverage) : read_next_process(coverage);
  }
  latest->is_valid = target->kind == TARGET_CGROUP ? read_cgroup(target->cgroup_fd, &latest->sum)
                                                   : read_machine(&latest->sum);
  return false;
}

static bool has_gap(const struct coverage *coverage) {
  const struct reading *earlier = &coverage->earlier, *latest = &coverage->latest;
  TABLE_FOR_EACH (entry, &earlier->entries)
    if (!table_get(&latest->entries, entry->key) &&
        !table_get(&earlier->entries, ((const struct entry *)entry->value)->parent_pid))
      return true;
  // A listing can pass over a process while its siblings exit.
  TABLE_FOR_EACH (entry, &latest->entries)
    if (!table_get(&earlier->entries, entry->key) &&
        ((const struct entry *)entry->value)->start_boot_ns + YOUNG_MS * NS_PER_MS <
            earlier->boot_ns)
      return true;
  return !earlier->is_valid || !latest->is_valid || latest->sum.cpu_ns < earlier->sum.cpu_ns;
}

struct coverage_figures coverage_take(struct coverage *coverage, uint64_t sampled_ns,
                                      uint64_t orphans_ns) {
  struct cpu_account from = coverage->earlier.sum, to = coverage->latest.sum;
  struct coverage_figures added = {0};
  // An orphan is still sampled, but its time is in no account of the tree.
  if (!has_gap(coverage) &&
      (orphans_ns - coverage->orphans_ns) * ORPHANS_SHARE <= sampled_ns - coverage->sampled_ns)
    added = (struct coverage_figures){
        {to.cpu_ns - from.cpu_ns, to.kernel_ns - MIN(to.kernel_ns, from.kernel_ns)},
        sampled_ns - coverage->sampled_ns};
  reading_free(&coverage->earlier);
  coverage->earlier = coverage->latest;
  coverage->latest = (struct reading){0};
  coverage->sampled_ns = sampled_ns;
  coverage->orphans_ns = orphans_ns;
  return added;
}
