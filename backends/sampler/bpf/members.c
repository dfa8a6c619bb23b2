#include "backends/sampler/bpf/members.h"

#include "base/clock.h"
#include "ebpf/system.h"
#include "profile/pipeline.h"
#include <errno.h>
#include <linux/bpf.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/statfs.h>

int bpf_members_describe(const struct target *target, struct settings *settings,
                         struct error *error) {
  settings->scope = target->kind == TARGET_SYSTEM   ? SCOPE_SYSTEM
                    : target->kind == TARGET_CGROUP ? SCOPE_CGROUP
                    : target->tid_count             ? SCOPE_THREADS
                                                    : SCOPE_PROCESSES;
  settings->inherits = target->inherit;
  if (target->kind != TARGET_CGROUP)
    return 0;
  struct statfs system;
  struct stat folder;
  if (fstatfs(target->cgroup_fd, &system) < 0 || system.f_type != CGROUP2_SUPER_MAGIC ||
      fstat(target->cgroup_fd, &folder) < 0)
    return ERROR(error, -EOPNOTSUPP, "it needs a cgroup of version 2");
  settings->cgroup_id = folder.st_ino;
  return 0;
}

void bpf_members_free(struct bpf_members *members) {
  process_tree_free(members->processes);
  thread_list_free(members->threads);
  *members = (struct bpf_members){0};
}

// Its id may have gone to another process.
static bool has_exited(const struct target *target, uint32_t pid) {
  for (size_t i = 0; i < target->process_count; i++)
    if (target->processes[i].pid == pid)
      return poll(&(struct pollfd){target->processes[i].pidfd, POLLIN}, 1, 0) > 0;
  return false;
}

static int refuse(int result, struct error *error) {
  return result == -E2BIG
             ? ERROR(error, result, "it follows at most %u processes", LIMIT_BPF_PROCESSES)
             : ERROR(error, result, "the kernel has no memory to follow the target");
}

static int add_process(struct bpf_members *members, const struct target *target, uint32_t pid,
                       int processes_fd) {
  if (has_exited(target, pid))
    return 0;
  struct followed_process process = {.salt = clock_now_ns() + pid, .awaits_exec = target->at_exec};
  int result = bpf_system_update(processes_fd, pid, &process, BPF_NOEXIST);
  members->process_count++;
  if (!target->at_exec)
    members->unsent = (struct sideband){SIDEBAND_PROCESS, pid, pid, clock_now_ns()};
  return result == -EEXIST ? 0 : result;
}

static int begin(struct bpf_members *members, const struct target *target, int threads_fd) {
  int result = (members->processes = process_tree_of(target)) ? 0 : -ENOMEM;
  for (size_t i = 0; result == 0 && i < target->tid_count; i++)
    result = bpf_system_update(threads_fd, target->tids[i], &target->tids[i], BPF_ANY);
  return result;
}

// For a wall-clock profile, and for the exits of chosen threads, even those that never run count.
static int announce_next_thread(struct bpf_members *members) {
  uint32_t pid, tid;
  uint64_t group = 0;
  enum listing_step step = thread_list_next(members->threads, &pid, &tid);
  if (step == LISTING_FOUND && (pid || proc_status_number(tid, "Tgid", false, &group) == 0))
    members->unsent =
        (struct sideband){SIDEBAND_THREAD, pid ? pid : (uint32_t)group, tid, clock_now_ns()};
  return step == LISTING_END ? 0 : -EAGAIN;
}

int bpf_members_add_next(struct bpf_members *members, struct sample_source *source,
                         int processes_fd, int threads_fd, struct error *error) {
  const struct target *target = source->target;
  if (target->kind != TARGET_TASKS)
    return 0;
  if (members->unsent.tid) {
    if (source_yield_sideband(source, &members->unsent) == 0)
      members->unsent.tid = 0;
    return -EAGAIN;
  }
  if (members->threads)
    return announce_next_thread(members);

  uint32_t pid;
  int result = members->processes ? 0 : begin(members, target, threads_fd);
  enum listing_step step = result < 0 ? LISTING_END : process_tree_next(members->processes, &pid);
  if (step == LISTING_FOUND)
    result = add_process(members, target, pid, processes_fd);
  if (result < 0 || step != LISTING_END)
    return result < 0 ? refuse(result, error) : -EAGAIN;
  if (!members->process_count)
    return ERROR(error, -ESRCH, "the target exited before sampling began");
  if (!(source->request->wall_clock || target->tid_count) || target->at_exec)
    return 0;
  return (members->threads = thread_list_new(target)) ? -EAGAIN : refuse(-ENOMEM, error);
}
