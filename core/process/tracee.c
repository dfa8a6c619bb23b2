#include "process/tracee.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "process/procfs.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

int tracee_check(uint32_t tid) {
  // This cannot succeed, but only a refusal gives another error.
  if (ptrace(PTRACE_INTERRUPT, getpid(), NULL, NULL) < 0 && errno != ESRCH)
    return -EPERM;
  if (proc_would_wait(tid))
    return -EBUSY;
  // Opening takes the same permission as attaching.
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/mem", tid);
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
  return fd >= 0 ? 0 : errno == EACCES ? -EPERM : -errno;
}

uint32_t tracee_tracer(uint32_t tid) {
  uint64_t tracer = 0;
  proc_status_number(tid, "TracerPid", false, &tracer);
  return (uint32_t)tracer;
}

ssize_t tracee_read_some(uint32_t tid, uint64_t address, void *out, size_t size) {
  struct iovec ours = {out, size}, theirs = {(void *)(uintptr_t)address, size};
  ssize_t got = process_vm_readv((pid_t)tid, &ours, 1, &theirs, 1, 0);
  return got >= 0 ? got : errno == EFAULT ? 0 : -errno;
}

bool tracee_read(uint32_t tid, uint64_t address, void *out, size_t size) {
  return tracee_read_some(tid, address, out, size) == (ssize_t)size;
}

static uint64_t number_after(const char *text, const char *heading, int base) {
  const char *at = strstr(text, heading);
  return at ? strtoull(at + strlen(heading), NULL, base) : 0;
}

struct signal_sets tracee_signals(uint32_t tid) {
  char status[16 * KIB];
  if (file_read_text(status, sizeof status, "/proc/%u/status", tid) < 0)
    return (struct signal_sets){.handled = UINT64_MAX};
  return (struct signal_sets){
      number_after(status, "\nSigPnd:", 16) | number_after(status, "\nShdPnd:", 16),
      number_after(status, "\nSigCgt:", 16) & ~number_after(status, "\nSigBlk:", 16)};
}

void tracee_file_name(uint32_t tid, uint64_t fd, char *name, size_t size) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/fd/%u", tid, (uint32_t)fd);
  ssize_t length = readlink(path, name, size - 1);
  name[MAX(length, 0)] = 0;
}

bool tracee_file_blocks(uint32_t tid, uint64_t fd) {
  char text[128];
  return file_read_text(text, sizeof text, "/proc/%u/fdinfo/%u", tid, (uint32_t)fd) > 0 &&
         !(number_after(text, "\nflags:", 8) & O_NONBLOCK);
}

static bool is_driver(int folder, const char *name, const void *unused UNUSED) {
  static const char *const plain[] = {"null", "zero", "full", "random",  "urandom", "tty",
                                      "pts/", "ptmx", "shm/", "console", "net/tun", "fuse"};
  char link[32] = "";
  struct stat status;
  if (readlinkat(folder, name, link, sizeof link - 1) < 0 || !text_starts_with(link, "/dev/"))
    return text_starts_with(link, "anon_inode:kvm");
  for (size_t i = 0; i < ARRAY_SIZE(plain); i++)
    if (text_starts_with(link + strlen("/dev/"), plain[i]))
      return false;
  return fstatat(folder, name, &status, 0) == 0 && S_ISCHR(status.st_mode);
}

// The answer is kept a moment, as many threads of one process are asked about in a row.
bool tracee_has_driver_open(uint32_t pid) {
  static uint64_t asked_ns;
  static uint32_t asked_pid;
  static bool answer;
  if (pid != asked_pid || clock_now_ns() - asked_ns > NS_PER_S) {
    answer = proc_any_fd(asked_pid = pid, is_driver, NULL);
    asked_ns = clock_now_ns();
  }
  return answer;
}

// The vector's first type is a small number, and a 32-bit one has its value beside it.
bool tracee_is_32_bit(uint32_t tid) {
  char start[sizeof(uint64_t) + 1];
  return file_read_text(start, sizeof start, "/proc/%u/auxv", tid) >= (ssize_t)sizeof(uint64_t) &&
         memcmp(start + sizeof(uint32_t), &(uint32_t){0}, sizeof(uint32_t)) != 0;
}

// Whoever is given a socket gives it the class and priority of their own cgroups of version 1.
static bool shares_network_cgroups(uint32_t pid) {
  char own[16 * KIB], other[16 * KIB];
  if (file_read_text(own, sizeof own, "/proc/self/cgroup") < 0 ||
      file_read_text(other, sizeof other, "/proc/%u/cgroup", pid) < 0)
    return access("/proc/self/cgroup", F_OK) < 0;
  for (char *rest = other, *line; (line = strsep(&rest, "\n"));) {
    const char *controller = strstr(line, "net_"), *same = strstr(own, line);
    if (controller && controller < strchrnul(line, '/') && (!same || same[strlen(line)] != '\n'))
      return false;
  }
  return true;
}

bool tracee_socket_option(uint32_t pid, uint64_t fd, int option, void *value, size_t size) {
  char name[sizeof "socket:"];
  tracee_file_name(pid, fd, name, sizeof name);
  // Closing a copy of any other file would flush it.
  if ((name[0] && strcmp(name, "socket:") != 0) || !shares_network_cgroups(pid))
    return false;
  AUTO_CLOSE int process = (int)syscall(SYS_pidfd_open, pid, 0);
  AUTO_CLOSE int copy = process < 0 ? -1 : (int)syscall(SYS_pidfd_getfd, process, (int)fd, 0);
  return copy >= 0 &&
         getsockopt(copy, SOL_SOCKET, option, value, &(socklen_t){(socklen_t)size}) == 0;
}
