#include "process/tracee.h"

#include "base/file.h"
#include "process/procfs.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>

int tracee_check(uint32_t tid) {
  // This cannot succeed, but only a refusal gives another error.
  if (ptrace(PTRACE_INTERRUPT, getpid(), NULL, NULL) < 0 && errno != ESRCH)
    return -EPERM;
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

bool tracee_read(uint32_t tid, uint64_t address, void *out, size_t size) {
  return process_vm_readv((pid_t)tid, &(struct iovec){out, size}, 1,
                          &(struct iovec){(void *)address, size}, 1, 0) == (ssize_t)size;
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

bool tracee_socket_option(uint32_t pid, uint64_t fd, int option, void *value, size_t size) {
  AUTO_CLOSE int process = (int)syscall(SYS_pidfd_open, pid, 0);
  AUTO_CLOSE int copy = process < 0 ? -1 : (int)syscall(SYS_pidfd_getfd, process, (int)fd, 0);
  return copy >= 0 &&
         getsockopt(copy, SOL_SOCKET, option, value, &(socklen_t){(socklen_t)size}) == 0;
}
