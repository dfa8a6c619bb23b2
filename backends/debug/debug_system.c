#include "backends/debug/debug_system.h"

#include "base/file.h"
#include "process/procfs.h"
#include "process/seize.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

// Limit: one wait for a thread inside an exec. Past it: it is tried again.
#define LIMIT_DEBUG_SEIZE_US 2000U

int debug_ptrace(int request, uint32_t tid, uintptr_t address, uintptr_t data) {
  long result = syscall(SYS_ptrace, (long)request, (long)tid, address, data);
  return result < 0 ? -errno : (int)result;
}

int debug_seize(uint32_t tid) {
  static const uintptr_t options = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK |
                                   PTRACE_O_TRACEVFORKDONE | PTRACE_O_TRACEEXEC |
                                   PTRACE_O_TRACESYSGOOD;
  int seized = seize_in_time(tid, options, LIMIT_DEBUG_SEIZE_US);
  int interrupted = debug_ptrace(PTRACE_INTERRUPT, tid, 0, 0);
  return interrupted == 0 || seized == 0 ? interrupted : seized;
}

int debug_kill(uint32_t pid, uint32_t tid, uint32_t signal) {
  int result = tid ? tgkill((pid_t)pid, (pid_t)tid, (int)signal) : kill((pid_t)pid, (int)signal);
  return result < 0 ? -errno : 0;
}

char debug_thread_state(uint32_t tid) {
  struct proc_stat stat;
  int result = proc_thread_stat_read(tid, tid, &stat);
  if (result < 0)
    return proc_is_gone(result) ? 'X' : '?';
  return stat.state;
}

bool debug_blocked_at(uint32_t tid, uint64_t *sp, uint64_t *pc) {
  char text[256];
  if (file_read_text(text, sizeof text, "/proc/%u/syscall", tid) <= 0)
    return false;
  uint64_t *last_first[] = {pc, sp};
  for (size_t i = 0; i < ARRAY_SIZE(last_first); i++) {
    char *word = strrchr(text, ' ');
    if (!word)
      return false;
    *last_first[i] = strtoull(word, NULL, 16);
    *word = 0;
  }
  return true;
}

static int proc_open(uint32_t tid, const char *name, int flags) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/%s", tid, name);
  int fd = open(path, flags | O_CLOEXEC);
  return fd < 0 ? -errno : fd;
}

ssize_t debug_read_auxiliary_vector(uint32_t tid, void *out, size_t size) {
  AUTO_CLOSE int fd = proc_open(tid, "auxv", O_RDONLY);
  if (fd < 0)
    return fd;
  ssize_t got = read(fd, out, size);
  return got < 0 ? -errno : got;
}

int debug_memory_open(uint32_t tid) {
  return proc_open(tid, "mem", O_RDWR);
}

size_t debug_memory_read(int fd, uint64_t address, void *out, size_t size) {
  ssize_t got = pread(fd, out, size, (off_t)address);
  return (size_t)MAX(got, 0);
}

size_t debug_memory_write(int fd, uint64_t address, const void *data, size_t size) {
  ssize_t put = pwrite(fd, data, size, (off_t)address);
  return (size_t)MAX(put, 0);
}
