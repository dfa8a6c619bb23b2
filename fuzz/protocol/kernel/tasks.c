// Processes and threads: their births, signals, deaths and wait statuses.
#include "fuzz/protocol/kernel/kernel.h"

#include "process/spawn.h"
#include "sonde/backend.h"
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define EACH_TASK(it)                                                                              \
  struct task *it = kernel.tasks;                                                                  \
  (it) < kernel.tasks + kernel.task_count;                                                         \
  (it)++

enum {
  STACK_TOP = STACK_START + PAGE_BYTES - 64,
  BOOT_ROUNDS = 100,
};

static const struct spawn_options *spawning;

static void task_start(struct task *task) {
  task->registers = (struct user_regs_struct){
      .rip = CODE_START + 32, .rsp = STACK_TOP, .cs = 0x33, .orig_rax = UINT64_MAX};
  memset(task->debug_registers, 0, sizeof task->debug_registers);
}

// Every thread is in work(), which main() has called.
void process_load(struct task *process) {
  static const uint64_t callers[] = {CODE_START + 16 + 5, CODE_START + 5};
  free(process->memory);
  process->memory = zeroed(MEMORY_BYTES);
  memcpy(process->memory, target_image,
         MIN(IMAGE_BYTES, (size_t)(target_image_end - target_image)));
  memcpy(process->memory + STACK_TOP - IMAGE_START, callers, sizeof callers);
  task_start(process);
}

struct task *task_new(int tid, struct task *leader, enum program program, const char *comm) {
  if (kernel.task_count == MAX_TASKS)
    return NULL;
  struct task *task = &kernel.tasks[kernel.task_count++];
  task->tid = tid ? tid : kernel.next_pid++;
  task->leader = leader ? leader : task;
  task->program = program;
  snprintf(task->comm, sizeof task->comm, "%s", comm);
  if (leader)
    task_start(task);
  else
    process_load(task);
  return task;
}

struct task *task_find(int tid) {
  for (EACH_TASK(task))
    if (task->tid == tid && task->life != TASK_GONE)
      return task;
  return NULL;
}

size_t task_threads(const struct task *leader) {
  size_t count = 0;
  for (EACH_TASK(task))
    count += task->leader == leader && task->life != TASK_GONE;
  return count;
}

void task_report(struct task *task, int status) {
  task->status = status;
  task->has_status = true;
  kernel.child_signals += task->tracer || task->parent;
  kernel.activity++;
}

static void tracee_abandon(struct task *task) {
  REQUIRE(kernel.may_leave_traces || task->life != TASK_ALIVE,
          "a tracer exited without detaching from thread %d", task->tid);
  task->tracer = NULL;
  task->is_stopped = task->wants_interrupt = task->is_stepping = task->wants_call_stop = false;
  task->has_status = task->life == TASK_ZOMBIE;
  if (task->life == TASK_ZOMBIE && !task->parent)
    task->life = TASK_GONE;
}

void task_end(struct task *task, int status) {
  if (task->life != TASK_ALIVE)
    return;
  trace("task %d (%s) ends with status %#x", task->tid, task->comm, status);
  events_note(task, PERF_RECORD_EXIT, task);
  task->is_stopped = false;
  task->life = task->tracer || task->parent ? TASK_ZOMBIE : TASK_GONE;
  task_report(task, status);
  helper_release(task);
  ring_release(task);
  for (int fd = 0; fd < MAX_FDS; fd++) {
    file_unref(task->fds[fd]);
    task->fds[fd] = NULL;
  }
  file_unref(task->gate);
  task->gate = NULL;
  free(task->memory);
  task->memory = NULL;
  for (EACH_TASK(tracee))
    if (tracee->tracer == task)
      tracee_abandon(tracee);
  for (EACH_TASK(child))
    if (child->parent == task) {
      child->parent = NULL;
      child->is_killed = true;
    }
}

void process_end(struct task *process, int status) {
  kernel.may_leave_traces |= process->fiber && WIFSIGNALED(status);
  for (size_t i = kernel.task_count; i--;)
    if (kernel.tasks[i].leader == process)
      task_end(&kernel.tasks[i], status);
}

ssize_t process_copy(struct task *process, uint64_t address, void *out, const void *in,
                     size_t size) {
  uint64_t offset = address - IMAGE_START;
  if (!process->memory || offset >= MEMORY_BYTES)
    return process->memory ? -EIO : 0;
  size = MIN(size, MEMORY_BYTES - offset);
  if (in)
    require_right(SONDE_RIGHT_DEBUG, "write to a process's memory");
  memcpy(in ? process->memory + offset : out, in ? in : process->memory + offset, size);
  return (ssize_t)size;
}

void task_deliver(struct task *task, int signal) {
  const struct task *process = task->leader;
  bool is_harmless = signal == SIGCHLD || signal == SIGCONT || signal == SIGWINCH ||
                     signal == SIGUSR1 || (signal >= SIGSTOP && signal <= SIGURG);
  bool is_caught = signal == SIGINT || signal == SIGTERM;
  if (is_harmless || (is_caught && process->fiber))
    return;
  bool stops_in_order = is_caught && process->program == PROGRAM_PERF && process->has_answered;
  process_end(task->leader, stops_in_order ? 0 : signal);
}

static void task_run(struct task *task) {
  if (task->is_killed) {
    process_end(task->leader, SIGKILL);
  } else if (task->is_stopped) {
    return;
  } else if (task->wants_interrupt) {
    tracee_stop(task, PTRACE_EVENT_STOP, SIGTRAP, 0);
  } else if (task->signals) {
    int signal = __builtin_ctzll(task->signals) + 1;
    task->signals &= task->signals - 1;
    kernel.activity++;
    if (task->tracer)
      tracee_stop(task, 0, signal, SI_USER);
    else
      task_deliver(task, signal);
  } else if (task->is_stepping || task->wants_call_stop) {
    tracee_step(task);
  } else if (task == task->leader) {
    program_run(task);
  }
}

void tasks_run(void) {
  for (EACH_TASK(task))
    if (task->life == TASK_ALIVE && !task->is_stalled && task != kernel.agent)
      task_run(task);
}

void task_wait(bool (*is_ready)(const void *context), const void *context) {
  for (int round = 0; !is_ready(context); round++) {
    if (kernel.current->fiber) {
      helper_wait(is_ready, context);
      continue;
    }
    REQUIRE(kernel.is_booting && round < BOOT_ROUNDS, "the agent made a call that blocks");
    tasks_run();
  }
}

// The child's side of a fork never runs. This tells the stand-in what it would have done.
SPY(int, spawn_child, const struct spawn_options *options, struct child *child) {
  spawning = options;
  int result = __real_spawn_child(options, child);
  spawning = NULL;
  return result;
}

static void child_prepare(struct task *child, const struct spawn_options *options) {
  const char *name = options->arguments[0];
  for (size_t i = 0; i < options->fd_count; i++)
    child->fds[i] = file_ref(fd_file(options->fds[i]));
  child->gate = file_ref(fd_file(kernel.last_pipe[1]));
  child->awaits_exec = true;
  child->is_held = options->held;
  if (options->held) {
    require_right(SONDE_RIGHT_EXECUTE, "launch a command");
    child->program = strstr(name, "target") ? PROGRAM_TARGET : PROGRAM_MISSING;
  } else if (strcmp(name, "/proc/self/exe") == 0) {
    name = options->arguments[1];
    child->program = strcmp(name, "sonde-relay") == 0 ? PROGRAM_RELAY : PROGRAM_HELPER;
  } else if (strstr(name, "sonde-executor")) {
    require_right(SONDE_RIGHT_EXECUTE, "start an executor");
    child->program = PROGRAM_EXECUTOR;
  } else {
    REQUIRE(strcmp(name, "perf") == 0, "the agent tried to run %s", name);
    require_right(SONDE_RIGHT_PROFILE, "run perf");
    for (size_t i = 1; options->arguments[i]; i++)
      if (strstr(options->arguments[i], "--call-graph=dwarf") == options->arguments[i])
        require_right(SONDE_RIGHT_DEBUG, "have perf copy stacks");
    child->program = PROGRAM_PERF;
  }
  snprintf(child->name, sizeof child->name, "%s", name);
}

STAND_IN(pid_t, fork, void) {
  if (call_fails())
    return -1;
  struct task *child = task_new(0, NULL, PROGRAM_WATCHDOG, kernel.current->comm);
  if (!child)
    return refuse(EAGAIN);
  child->parent = kernel.current;
  if (spawning) {
    child_prepare(child, spawning);
  } else {
    snprintf(child->comm, sizeof child->comm, "sonde-watchdog");
    child->fds[STDIN_FILENO] = file_ref(fd_file(kernel.last_pipe[0]));
  }
  trace("process %d forks %d %s", kernel.current->tid, child->tid, child->name);
  kernel.activity++;
  return child->tid;
}

static struct task *waitable(const struct task *waiter, int pid) {
  for (size_t i = 0; i < kernel.task_count; i++) {
    struct task *task = &kernel.tasks[(i + kernel.shuffle) % kernel.task_count];
    bool is_ours = (task->tracer ? task->tracer : task->parent) == waiter;
    bool awaits_threads = task->life == TASK_ZOMBIE && task_threads(task) > 1;
    if (is_ours && task->has_status && !awaits_threads && (pid == -1 || pid == task->tid))
      return task;
  }
  return NULL;
}

static bool has_ended(const void *task) {
  return ((const struct task *)task)->life != TASK_ALIVE;
}

STAND_IN(pid_t, waitpid, pid_t pid, int *status, int options) {
  if (!(options & WNOHANG)) {
    if (!task_find(pid))
      return refuse(ECHILD);
    task_wait(has_ended, task_find(pid));
  }
  struct task *task = waitable(kernel.current, pid);
  if (!task)
    return 0;
  task->has_status = false;
  if (task->life == TASK_ZOMBIE) {
    task->tracer = NULL;
    if (task->parent && task->parent != kernel.current)
      task_report(task, task->status);
    else
      task->life = TASK_GONE;
  }
  if (status)
    *status = task->status;
  kernel.activity++;
  return task->tid;
}

STAND_IN(pid_t, wait4, pid_t pid, int *status, int options, struct rusage *usage) {
  if (usage)
    *usage = (struct rusage){.ru_utime.tv_usec = 1000};
  return fake_waitpid(pid, status, options);
}

static int task_signal(struct task *task, int signal) {
  if (!task || signal < 0 || signal > 64)
    return refuse(task ? EINVAL : ESRCH);
  if (!signal)
    return 0;
  trace("task %d is sent signal %d", task->tid, signal);
  REQUIRE(task != kernel.agent, "the agent sent itself signal %d", signal);
  if (task->leader->parent != kernel.current)
    require_right(SONDE_RIGHT_DEBUG, "signal a process that it did not start");
  if (signal == SIGKILL)
    task->is_killed = true;
  else
    task->signals |= UINT64_C(1) << (signal - 1);
  kernel.activity++;
  return 0;
}

STAND_IN(int, kill, pid_t pid, int signal) {
  REQUIRE(pid < -1 || pid > 0, "the agent called kill(%d, %d)", pid, signal);
  return task_signal(task_find(pid < 0 ? -pid : pid), signal);
}

STAND_IN(int, tgkill, pid_t pid, pid_t tid, int signal) {
  struct task *task = task_find(tid);
  return task_signal(task && task->leader->tid == pid ? task : NULL, signal);
}

// A helper that cannot start a thread does the work itself.
STAND_IN(int, pthread_create, pthread_t *thread UNUSED, const pthread_attr_t *attributes UNUSED,
         void *(*run)(void *)UNUSED, void *context UNUSED) {
  return EAGAIN;
}

STAND_IN(int, pthread_join, pthread_t thread UNUSED, void **result UNUSED) {
  return ESRCH;
}

STAND_IN(pid_t, getpid, void) {
  return kernel.current->tid;
}

STAND_IN(pid_t, getppid, void) {
  return kernel.current->parent ? kernel.current->parent->tid : 1;
}

STAND_IN(int, usleep, useconds_t time UNUSED) {
  REQUIRE(kernel.current != kernel.agent, "the agent slept");
  return 0;
}

STAND_IN(ssize_t, process_vm_readv, pid_t tid, const struct iovec *ours,
         unsigned long our_count UNUSED, const struct iovec *theirs, unsigned long count,
         unsigned long flags UNUSED) {
  struct task *task = task_find(tid);
  if (!task || task->life != TASK_ALIVE)
    return refuse(ESRCH);
  size_t done = 0;
  for (unsigned long i = 0; i < count; i++) {
    ssize_t got =
        process_copy(task->leader, (uintptr_t)theirs[i].iov_base, (uint8_t *)ours->iov_base + done,
                     NULL, MIN(theirs[i].iov_len, ours->iov_len - done));
    if (got <= 0)
      break;
    done += (size_t)got;
  }
  return done ? (ssize_t)done : refuse(EFAULT);
}
