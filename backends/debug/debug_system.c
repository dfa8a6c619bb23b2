#include "backends/debug/debug_system.h"

#include "backends/debug/cpu.h"
#include "base/file.h"
#include "process/procfs.h"
#include "process/seize.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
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

bool debug_trap_is_queued(uint32_t tid) {
  siginfo_t queued[16];
  struct __ptrace_peeksiginfo_args range = {.nr = ARRAY_SIZE(queued)};
  for (;; range.off += ARRAY_SIZE(queued)) {
    int count = debug_ptrace(PTRACE_PEEKSIGINFO, tid, (uintptr_t)&range, (uintptr_t)queued);
    for (int i = 0; i < count; i++) {
      uint64_t blocked = 0;
      if (queued[i].si_signo == SIGTRAP && cpu_trap_of(&queued[i]) != CPU_TRAP_NONE)
        return debug_ptrace(PTRACE_GETSIGMASK, tid, sizeof blocked, (uintptr_t)&blocked) == 0 &&
               !(blocked >> (SIGTRAP - 1) & 1);
    }
    if (count < (int)ARRAY_SIZE(queued))
      return false;
  }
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

static bool any_fd(uint32_t pid, bool (*matches)(int folder, const char *name, const void *wanted),
                   const void *wanted) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/fd", pid);
  DIR *folder = opendir(path);
  if (!folder)
    return false;
  bool found = false;
  for (const struct dirent *entry; !found && (entry = readdir(folder));)
    found = entry->d_name[0] != '.' && matches(dirfd(folder), entry->d_name, wanted);
  closedir(folder);
  return found;
}

// The log may go to a socket too, but the agent never waits for that.
static bool is_socket_to(int folder UNUSED, const char *name, const void *pid) {
  int fd = (int)strtol(name, NULL, 10), listens = 0;
  struct ucred peer;
  return fd != STDOUT_FILENO && fd != STDERR_FILENO &&
         getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
         (uint32_t)peer.pid == *(const uint32_t *)pid &&
         getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) == 0 &&
         !listens;
}

static bool is_writer_of(int folder, const char *name, const void *pipe_name) {
  char link[64] = "";
  struct stat status;
  return readlinkat(folder, name, link, sizeof link - 1) > 0 && strcmp(link, pipe_name) == 0 &&
         fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && (status.st_mode & S_IWUSR);
}

bool debug_is_transport(uint32_t pid) {
  char input[64] = "";
  return any_fd((uint32_t)getpid(), is_socket_to, &pid) ||
         (readlink("/proc/self/fd/0", input, sizeof input - 1) > 0 &&
          strncmp(input, "pipe:", strlen("pipe:")) == 0 && any_fd(pid, is_writer_of, input));
}
