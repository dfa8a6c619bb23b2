#include "process/waits.h"

#include "base/clock.h"
#include "base/file.h"
#include "process/procfs.h"
#include "process/tracee.h"
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum timeout_kind {
  TIMEOUT_NONE,
  TIMEOUT_MILLISECONDS,
  TIMEOUT_TIMESPEC,
  TIMEOUT_RING,
  TIMEOUT_RECEIVE, // the option of the socket that is the first argument
  TIMEOUT_SEND,
};

enum {
  RING_EXTENDED_ARGUMENT = 1 << 3,
  RING_ABSOLUTE_OR_REGISTERED = 1 << 5 | 1 << 6,
  RING_TIMEOUT_OFFSET = 16,
  // A longer timeout is as good as none.
  LONGEST_TIMEOUT_S = 366 * 24 * 3600,
};

static const struct wait {
  long number;
  enum timeout_kind timeout;
  uint8_t argument; // that has the timeout
  int error;        // at its end
} waits[] = {
#ifdef SYS_epoll_wait
    {SYS_epoll_wait, TIMEOUT_MILLISECONDS, 3},
#endif
    {SYS_epoll_pwait, TIMEOUT_MILLISECONDS, 3},
    {SYS_epoll_pwait2, TIMEOUT_TIMESPEC, 3},
    {SYS_rt_sigtimedwait, TIMEOUT_TIMESPEC, 2, EAGAIN},
    {SYS_semop},
    {SYS_semtimedop, TIMEOUT_TIMESPEC, 3, EAGAIN},
    {SYS_io_getevents, TIMEOUT_TIMESPEC, 4},
    {SYS_io_pgetevents, TIMEOUT_TIMESPEC, 4},
    {SYS_io_uring_enter, TIMEOUT_RING, 4, ETIME},
    {SYS_accept, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_accept4, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_read, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_readv, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_recvfrom, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_recvmsg, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_recvmmsg, TIMEOUT_RECEIVE, 0, EAGAIN},
    {SYS_connect, TIMEOUT_SEND, 0, EINPROGRESS},
    {SYS_write, TIMEOUT_SEND, 0, EAGAIN},
    {SYS_writev, TIMEOUT_SEND, 0, EAGAIN},
    {SYS_sendto, TIMEOUT_SEND, 0, EAGAIN},
    {SYS_sendmsg, TIMEOUT_SEND, 0, EAGAIN},
    {SYS_sendmmsg, TIMEOUT_SEND, 0, EAGAIN},
    {SYS_sendfile, TIMEOUT_SEND, 0, EAGAIN},
    {SYS_splice, TIMEOUT_RECEIVE, 0, EAGAIN},
};

static const struct wait *wait_find(long number) {
  for (const struct wait *wait = waits; wait < waits + ARRAY_SIZE(waits); wait++)
    if (wait->number == number)
      return wait;
  return NULL;
}

bool wait_is_broken_by_stops(long number) {
  return wait_find(number);
}

bool wait_is_always_broken(long number) {
  const struct wait *wait = wait_find(number);
  return wait && wait->timeout != TIMEOUT_RECEIVE && wait->timeout != TIMEOUT_SEND;
}

int64_t wait_timeout_result(uint32_t pid, const struct system_call *call) {
  int domain;
  if (call->number == SYS_connect &&
      tracee_socket_option(pid, call->arguments[0], SO_DOMAIN, &domain, sizeof domain) &&
      domain == AF_UNIX)
    return -EAGAIN;
  return -wait_find(call->number)->error;
}

static uint64_t timespec_read_ns(uint32_t tid, uint64_t address) {
  struct timespec time;
  return address && tracee_read(tid, address, &time, sizeof time) &&
                 (uint64_t)time.tv_sec < LONGEST_TIMEOUT_S
             ? timespec_ns(time)
             : 0;
}

uint64_t wait_timeout_ns(uint32_t pid, uint32_t tid, const struct system_call *call) {
  const struct wait *wait = wait_find(call->number);
  uint64_t argument = wait ? call->arguments[wait->argument] : 0, flags = call->arguments[3];
  struct timeval time;
  switch (wait ? wait->timeout : TIMEOUT_NONE) {
  case TIMEOUT_MILLISECONDS:
    return (int32_t)argument > 0 ? (uint32_t)argument * NS_PER_MS : 0;
  case TIMEOUT_TIMESPEC:
    return timespec_read_ns(tid, argument);
  case TIMEOUT_RING:
    return (flags & RING_EXTENDED_ARGUMENT) && !(flags & RING_ABSOLUTE_OR_REGISTERED) &&
                   tracee_read(tid, argument + RING_TIMEOUT_OFFSET, &argument, sizeof argument)
               ? timespec_read_ns(tid, argument)
               : 0;
  case TIMEOUT_RECEIVE:
  case TIMEOUT_SEND:
    return tracee_socket_option(pid, argument,
                                wait->timeout == TIMEOUT_SEND ? SO_SNDTIMEO : SO_RCVTIMEO, &time,
                                sizeof time) &&
                   time.tv_sec < LONGEST_TIMEOUT_S
               ? timeval_ns(time)
               : 0;
  default:
    return 0;
  }
}

static const char *value_of(const char *text, const char *key) {
  const char *at = strstr(text, key);
  at = at ? strchr(at, ':') : NULL;
  return at ? at + 1 : "";
}

// The time is in milliseconds, with six decimals.
static struct wait_start last_run_read(uint32_t tid) {
  char text[4 * KIB], *decimals;
  struct proc_stat stat;
  if (file_read_text(text, sizeof text, "/proc/%u/sched", tid) < 0 ||
      proc_thread_stat_read(tid, tid, &stat) < 0)
    return (struct wait_start){0};
  uint64_t ran_ns = strtoull(value_of(text, "\nse.exec_start"), &decimals, 10) * NS_PER_MS;
  if (*decimals == '.')
    ran_ns += strtoull(decimals + 1, NULL, 10);
  return (struct wait_start){ran_ns, strtoull(value_of(text, "\nnr_voluntary_switches"), NULL, 10),
                             stat.last_cpu};
}

// The line is "running", or a system call's number, its arguments if there is one, sp and pc.
int blocked_call_read(uint32_t pid, uint32_t tid, struct blocked_call *blocked) {
  char text[256], *at;
  ssize_t length = file_read_text(text, sizeof text, "/proc/%u/task/%u/syscall", pid, tid);
  if (length < 0)
    return (int)length;
  *blocked = (struct blocked_call){{strtol(text, &at, 10)}};
  if (at == text)
    return -EBUSY;
  for (size_t i = 0; blocked->call.number >= 0 && i < ARRAY_SIZE(blocked->call.arguments); i++)
    blocked->call.arguments[i] = strtoull(at, &at, 16);
  blocked->sp = strtoull(at, &at, 16);
  blocked->pc = strtoull(at, &at, 16);
  return 0;
}

static bool is_in_wait(uint32_t tid) {
  struct blocked_call blocked;
  return blocked_call_read(tid, tid, &blocked) == 0 && wait_find(blocked.call.number);
}

// The second look shows that the time is not that of a thread that has woken since the first.
struct wait_start wait_start_read(uint32_t tid) {
  if (!is_in_wait(tid) || !call_can_have_deadline())
    return (struct wait_start){0};
  struct wait_start start = last_run_read(tid);
  return is_in_wait(tid) ? start : (struct wait_start){0};
}

// A CPU's clock leaves out its interrupts and what a hypervisor has taken, so only a thread on that
// CPU can tell its time. 0 if we may not run there.
static uint64_t cpu_clock_read(uint32_t cpu) {
  static struct reading {
    uint32_t cpu;
    uint64_t clock_ns, time_ns;
  } readings[64];
  struct reading *reading = &readings[cpu % ARRAY_SIZE(readings)];
  uint64_t age_ns = clock_now_ns() - reading->time_ns;
  if (reading->clock_ns && reading->cpu == cpu && age_ns < 100 * NS_PER_MS)
    return reading->clock_ns + age_ns;
  cpu_set_t before, only = {0};
  CPU_SET(cpu, &only);
  if (sched_getaffinity(0, sizeof before, &before) < 0 ||
      sched_setaffinity(0, sizeof only, &only) < 0)
    return 0;
  clock_cpu_ns(); // brings the kernel's figure up to date
  reading->clock_ns = last_run_read((uint32_t)getpid()).ran_ns;
  reading->time_ns = clock_now_ns();
  reading->cpu = cpu;
  sched_setaffinity(0, sizeof before, &before);
  return reading->clock_ns;
}

uint64_t wait_start_time(uint32_t tid, struct wait_start start) {
  struct wait_start stop = start.ran_ns ? last_run_read(tid) : start;
  // The stop is one switch. With any more, this is another wait.
  if (!stop.ran_ns || stop.switches > start.switches + 1)
    return 0;
  uint64_t clock_ns = stop.cpu == start.cpu ? stop.ran_ns : cpu_clock_read(start.cpu);
  uint64_t now_ns = clock_now_ns();
  return clock_ns >= start.ran_ns && clock_ns - start.ran_ns < now_ns
             ? now_ns - (clock_ns - start.ran_ns)
             : 0;
}
