#include "process/target.h"

#include "base/text.h"
#include "loop/job.h"
#include "loop/loop.h"
#include "process/cgroup.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/syscall.h>

_Static_assert(pb_arraysize(sonde_Target, pids) == LIMIT_TARGET_IDS, "schema");
_Static_assert(pb_arraysize(sonde_Target, tids) == LIMIT_TARGET_IDS, "schema");

enum {
  COMM_LENGTH = 15
};

static bool has_exited(int pidfd) {
  return poll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, 0) == 1;
}

// `id` may be any thread of the process.
static int target_add_process(struct target *target, uint32_t id, struct error *error) {
  uint64_t pid = id;
  int pidfd = -1;
  if (id && id <= INT32_MAX) {
    proc_status_number(id, "Tgid", false, &pid);
    for (size_t i = 0; i < target->process_count; i++)
      if (target->processes[i].pid == pid)
        return 0;
    pidfd = (int)syscall(SYS_pidfd_open, (pid_t)pid, 0);
    if (pidfd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
      return ERROR(error, -errno, "cannot watch process %u: %m", id);
  }
  if (pidfd < 0)
    return ERROR(error, -ESRCH, "there is no %s %u on the agent's machine; `sonde ps` lists them",
                 target->tid_count ? "thread" : "process", id);
  if (has_exited(pidfd)) {
    close(pidfd);
    return ERROR(error, -ESRCH, "process %u has already exited", id);
  }
  if (target->process_count == LIMIT_TARGET_IDS) {
    close(pidfd);
    return ERROR(error, -E2BIG, "more than %u processes match; use --cgroup or -a",
                 LIMIT_TARGET_IDS);
  }
  target->processes[target->process_count++] =
      (struct target_process){target, (uint32_t)pid, pidfd};
  return 0;
}

static int target_choose_cpus(struct target *target, const char *wanted, struct error *error) {
  // An offline CPU may come online during the capture.
  struct cpu_list usable;
  if (cpu_list_read("present", &usable) < 0)
    return ERROR(error, -E2BIG, "cannot list this machine's CPUs; the limit is %u", LIMIT_CPUS);
  target->cpus = target->usable_cpus = usable;
  target->has_chosen_cpus = wanted[0];
  if (!wanted[0])
    return 0;
  if (cpu_list_parse(wanted, &target->cpus) < 0)
    return ERROR(error, -EINVAL, "'%s' is not a list of CPUs, such as 0,2-3", wanted);
  if (target->kind != TARGET_TASKS)
    cpu_list_read("online", &usable);
  for (unsigned cpu = 0; cpu < LIMIT_CPUS; cpu++)
    if (cpu_list_has(&target->cpus, cpu) && !cpu_list_has(&usable, cpu))
      return ERROR(error, -EINVAL, "CPU %u is offline or does not exist", cpu);
  return 0;
}

static int target_fill(struct target *target, const sonde_Target *request, struct error *error) {
  int forms = !!request->pids_count + !!request->tids_count + !!request->name[0] +
              !!request->cgroup[0] + !!request->unit[0] + request->all_processes;
  if (forms != 1)
    return ERROR(error, -EINVAL,
                 "a target needs one of: pids, tids, a name, a cgroup, a unit, everything");
  target->kind = request->all_processes                   ? TARGET_SYSTEM
                 : request->cgroup[0] || request->unit[0] ? TARGET_CGROUP
                                                          : TARGET_TASKS;
  target->at_exec = request->at_exec && request->pids_count;
  target->inherit = !request->no_inherit;
  TEXT_COPY(target->name, request->name);

  int result = target_choose_cpus(target, request->cpus, error);
  for (size_t i = 0; result == 0 && i < request->pids_count; i++)
    result = target_add_process(target, request->pids[i], error);
  for (size_t i = 0; result == 0 && i < request->tids_count; i++) {
    if (!target->tid_count || !target_has_thread(target, request->tids[i]))
      target->tids[target->tid_count++] = request->tids[i];
    result = target_add_process(target, request->tids[i], error);
  }
  target->live_tids = target->tid_count;
  if (result == 0 && target->kind == TARGET_CGROUP) {
    target->cgroup_fd = request->unit[0] ? cgroup_open_unit(request->unit, error)
                                         : cgroup_open(request->cgroup, error);
    result = MIN(target->cgroup_fd, 0);
  }
  if (result == 0 && request->name[0] && (result = proc_ids_open(&target->search, 0)) < 0)
    return ERROR(error, result, "cannot list processes: %s", strerror(-result));
  return result;
}

int target_new(const sonde_Target *request, struct target **target, struct error *error) {
  struct target *made = calloc(1, sizeof *made);
  if (!made)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  made->cgroup_fd = made->search.fd = -1;
  int result = target_fill(made, request, error);
  if (result < 0)
    target_free(made);
  else
    *target = made;
  return result;
}

void target_free(struct target *target) {
  if (!target)
    return;
  for (size_t i = 0; i < target->process_count; i++) {
    job_free(target->processes[i].exit_job);
    close(target->processes[i].pidfd);
  }
  fd_close(&target->cgroup_fd);
  proc_ids_close(&target->search);
  free(target);
}

// The kernel keeps only the start of a long name.
static bool comm_matches(const char *comm, const char *name) {
  return strcmp(comm, name) == 0 ||
         (strlen(comm) == COMM_LENGTH && strncmp(comm, name, COMM_LENGTH) == 0);
}

int target_search(struct target *target, struct error *error) {
  if (target->search.fd < 0)
    return 0;
  for (uint32_t pid; (pid = proc_ids_next(&target->search));) {
    char comm[64];
    if (proc_comm_read(pid, comm, sizeof comm) == 0 && comm_matches(comm, target->name)) {
      int result = target_add_process(target, pid, error);
      if (result < 0 && result != -ESRCH)
        return result;
    }
    if (loop_should_yield())
      return -EAGAIN;
  }
  proc_ids_close(&target->search);
  if (!target->process_count)
    return ERROR(error, -ESRCH,
                 "no process is named '%s' on the agent's machine; `sonde ps` lists them",
                 target->name);
  return 0;
}

static void target_notify(struct target *target) {
  void (*exited)(void *context) = target->exited;
  target->exited = NULL;
  if (exited)
    exited(target->context);
}

static void process_exited(void *context) {
  struct target_process *process = context;
  struct target *target = process->target;
  // The end of a traced leader wakes the poll, although an exec or other threads may go on.
  if (!has_exited(process->pidfd) &&
      job_watch(process->exit_job, process->pidfd, POLLIN, false) == 0)
    return;
  if (--target->live_processes == 0)
    target_notify(target);
}

int target_watch(struct target *target, void (*exited)(void *context), void *context) {
  target->exited = exited;
  target->context = context;
  target->live_processes = target->process_count;
  for (size_t i = 0; i < target->process_count; i++) {
    struct target_process *process = &target->processes[i];
    process->exit_job = job_new(process_exited, process);
    if (!process->exit_job || job_watch(process->exit_job, process->pidfd, POLLIN, false) < 0)
      return -ENOMEM;
  }
  return 0;
}

void target_thread_exited(struct target *target, uint32_t tid) {
  for (size_t i = 0; i < target->tid_count; i++)
    if (target->tids[i] == tid) {
      target->tids[i] = 0;
      if (--target->live_tids == 0)
        target_notify(target);
    }
}

bool target_has_thread(const struct target *target, uint32_t tid) {
  for (size_t i = 0; i < target->tid_count; i++)
    if (target->tids[i] == tid)
      return true;
  return !target->tid_count;
}

bool target_is_removed(const struct target *target) {
  return target->kind == TARGET_CGROUP && cgroup_is_removed(target->cgroup_fd);
}
