// Boot and halt, faults, and the calls that have a fixed answer.
#include "fuzz/protocol/kernel/kernel.h"

#include "base/clock.h"
#include <linux/capability.h>
#include <linux/openat2.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

struct kernel kernel;

void finding(const char *format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "FINDING: %s\n", text);
  abort();
}

void trace(const char *format, ...) {
  static int is_wanted = -1;
  if (is_wanted < 0)
    is_wanted = getenv("SONDE_FUZZ_TRACE") != NULL;
  if (!is_wanted)
    return;
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "| %s\n", text);
}

void kernel_boot(bool is_privileged, bool has_counters) {
  memset(&kernel, 0, sizeof kernel);
  kernel.now_ns = 1000 * NS_PER_S;
  kernel.tick_ns = NS_PER_US;
  kernel.next_pid = FIRST_CHILD_PID;
  kernel.transfer_limit = SIZE_MAX;
  kernel.is_privileged = is_privileged;
  kernel.has_counters = has_counters;
  machine_populate();
}

static void require_target_unharmed(const struct task *task) {
  REQUIRE(!task->tracer, "thread %d is still traced", task->tid);
  if (kernel.may_leave_traces || task->life != TASK_ALIVE)
    return;
  REQUIRE(!(task->debug_registers[7] & 0xff), "thread %d still has a watchpoint", task->tid);
  size_t code = CODE_START - IMAGE_START;
  REQUIRE(!task->memory || memcmp(task->memory + code, target_image + code, CODE_BYTES) == 0,
          "process %d still has a breakpoint", task->tid);
}

void kernel_halt(void) {
  for (int fd = STDERR_FILENO + 1; fd < MAX_FDS; fd++) {
    const struct file *file = kernel.agent->fds[fd];
    REQUIRE(!file, "descriptor %d (kind %d) is still open: %s", fd, file->kind,
            file->node ? file->node->path : "");
  }
  for (size_t i = 0; i < kernel.task_count; i++) {
    const struct task *task = &kernel.tasks[i];
    require_target_unharmed(task);
    REQUIRE(task->parent != kernel.agent || task->life != TASK_ALIVE ||
                task->program == PROGRAM_TARGET,
            "child %d (%s) is still running", task->tid, task->comm);
  }
  REQUIRE(kernel.may_leave_traces || !nodes_below(TRACEFS_PATH "/instances"),
          "a tracefs instance is left");
  REQUIRE(kernel.may_leave_traces || node_find(GATOR_PATH "/enable")->content.data[0] == '0',
          "the gator driver is still enabled");
  for (size_t i = 0; i < kernel.task_count; i++)
    if (&kernel.tasks[i] != kernel.agent)
      task_end(&kernel.tasks[i], 0);
  memory_require_none();
  task_end(kernel.agent, 0);
  nodes_free();
}

bool fault_strikes(struct fault *fault) {
  if (!kernel.is_in_agent || !fault->count)
    return false;
  if (fault->after) {
    fault->after--;
    return false;
  }
  fault->count--;
  trace("process %d: a call fails with %s", kernel.current->tid, strerror(fault->error));
  errno = fault->error;
  return true;
}

bool call_fails(void) {
  bool fails = fault_strikes(&kernel.call_fault);
  kernel.may_leave_traces |= fails;
  return fails;
}

void require_right(uint32_t rights, const char *action) {
  REQUIRE(kernel.rights & rights, "the agent tried to %s, and no session has that right", action);
}

STAND_IN(int, clock_gettime, clockid_t clock, struct timespec *time) {
  uint64_t ns = kernel.now_ns += kernel.tick_ns;
  if (clock == CLOCK_REALTIME)
    ns += 1700000000 * NS_PER_S;
  else if (clock != CLOCK_MONOTONIC && clock != CLOCK_BOOTTIME)
    ns /= kernel.tick_ns > NS_PER_US ? 8 : 1024;
  *time = (struct timespec){(time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S)};
  return 0;
}

STAND_IN(ssize_t, getrandom, void *out, size_t size, unsigned flags UNUSED) {
  if (call_fails())
    return -1;
  memset(out, 0, size);
  kernel.random += 4;
  memcpy(out, &kernel.random, MIN(size, sizeof kernel.random));
  return (ssize_t)size;
}

STAND_IN(long, sysconf, int name) {
  return name == _SC_CLK_TCK ? 100 : name == _SC_PAGESIZE ? PAGE_BYTES : CPU_COUNT;
}

STAND_IN(int, uname, struct utsname *system) {
  *system = (struct utsname){"Linux", "fuzz", "6.1.0", "1", SONDE_ARCHITECTURE};
  return 0;
}

STAND_IN(int, getrlimit64, __rlimit_resource_t resource, struct rlimit64 *limit) {
  limit->rlim_cur = limit->rlim_max = resource == RLIMIT_NOFILE ? MAX_FDS : 2 * MIB;
  return 0;
}

STAND_IN(uid_t, geteuid, void) {
  return kernel.is_privileged ? 0 : 1000;
}

static long pidfd_open(int pid) {
  struct task *task = task_find(pid);
  if (!task || task->leader != task)
    return refuse(task ? EINVAL : ESRCH);
  if (call_fails())
    return -1;
  struct file *file = file_new(FILE_PROCESS, 0);
  file->task = task;
  return fd_install(file);
}

STAND_IN(long, syscall, long number, ...) {
  va_list list;
  va_start(list, number);
  uintptr_t a[5];
  for (size_t i = 0; i < ARRAY_SIZE(a); i++)
    a[i] = va_arg(list, uintptr_t);
  va_end(list);
  switch (number) {
  case SYS_ptrace:
    return tracee_request((long)a[0], (int)a[1], a[2], a[3]);
  case SYS_perf_event_open:
    return event_open((const void *)a[0], (int)a[1], (int)a[2], a[4]);
  case SYS_pidfd_open:
    return pidfd_open((int)a[0]);
  case SYS_openat2:
    return path_open((int)a[0], (const char *)a[1], (int)((const struct open_how *)a[2])->flags);
  case SYS_statx:
    return file_describe((int)a[0], (struct statx *)a[4]);
  case SYS_preadv2:
    return file_read_cached((int)a[0], (const struct iovec *)a[1], (int64_t)a[3]);
  case SYS_capget:
    memset((void *)a[1], kernel.is_privileged ? 0xff : 0,
           2 * sizeof(struct __user_cap_data_struct));
    return 0;
  case SYS_seccomp:
    return 0;
  default:
    return refuse(ENOSYS);
  }
}

// These have no effect here, and ignore their arguments.
#define ANSWER(name, value)                                                                        \
  long fake_##name(void);                                                                          \
  long fake_##name(void) {                                                                         \
    return value;                                                                                  \
  }

ANSWER(getpagesize, PAGE_BYTES)
ANSWER(getenv, 0)
ANSWER(getauxval, 0)
ANSWER(getrusage, 0)
ANSWER(sched_getcpu, 0)
ANSWER(sched_setaffinity, refuse(EINVAL))
ANSWER(sched_getaffinity, refuse(EINVAL))
ANSWER(signal, 0)
ANSWER(sigaction, 0)
ANSWER(sigprocmask, 0)
ANSWER(setitimer, 0)
ANSWER(setrlimit64, 0)
ANSWER(setpriority, 0)
ANSWER(prctl, 0)
ANSWER(umask, 0)
ANSWER(madvise, 0)
ANSWER(malloc_trim, 0)
ANSWER(flock, 0)
ANSWER(fdatasync, call_fails() ? -1 : 0)
ANSWER(fsync, call_fails() ? -1 : 0)
ANSWER(getxattr, refuse(ENODATA))
ANSWER(getsockopt, refuse(ENOTSOCK))
ANSWER(fsopen, refuse(EPERM))
ANSWER(socket, refuse(EAFNOSUPPORT))

// Only the child's side of a fork calls these, or they follow a call that is always refused.
#define UNREACHED(name) ANSWER(name, (finding("the agent called " #name), 0))

UNREACHED(accept4)
UNREACHED(chdir)
UNREACHED(close_range)
UNREACHED(dup2)
UNREACHED(dup3)
UNREACHED(epoll_create1)
UNREACHED(epoll_ctl)
UNREACHED(epoll_wait)
UNREACHED(execvpe)
UNREACHED(fsconfig)
UNREACHED(fsmount)
UNREACHED(mount)
UNREACHED(setgroups)
UNREACHED(setresgid)
UNREACHED(setresuid)
UNREACHED(setsid)
UNREACHED(siglongjmp)
UNREACHED(timerfd_create)
UNREACHED(timerfd_settime)
UNREACHED(unshare)

char **fake_environ = (char *[]){NULL};
