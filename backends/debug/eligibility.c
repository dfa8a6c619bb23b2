#include "backends/debug/eligibility.h"

#include "backends/debug/messages.h"
#include "backends/debug/watchdog.h"
#include "base/text.h"
#include "process/procfs.h"
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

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

// Whether the process is at the other end of one of the agent's connections.
static bool is_transport(uint32_t pid) {
  char input[64] = "";
  return any_fd((uint32_t)getpid(), is_socket_to, &pid) ||
         (readlink("/proc/self/fd/0", input, sizeof input - 1) > 0 &&
          strncmp(input, "pipe:", strlen("pipe:")) == 0 && any_fd(pid, is_writer_of, input));
}

static bool is_own_child(uint32_t pid, const char *name_prefix) {
  struct proc_stat stat;
  return proc_stat_read(pid, &stat) == 0 && stat.parent_pid == (uint32_t)getpid() &&
         text_starts_with(stat.comm, name_prefix);
}

int eligibility_check(uint32_t id, uint32_t *pid, struct error *error) {
  uint64_t group = 0;
  struct proc_stat stat = {0};
  int result = id ? proc_status_number(id, "Tgid", false, &group) : -ESRCH;
  if (result == 0)
    result = proc_stat_read((uint32_t)group, &stat);
  if (proc_is_gone(result))
    return ERROR(error, -ESRCH,
                 "there is no process %u on the agent's machine; `sonde ps` lists them", id);
  if (result < 0)
    return ERROR(error, result, "cannot read /proc/%u: %s", id, strerror(-result));
  *pid = (uint32_t)group;
  if (*pid == (uint32_t)getpid() || is_own_child(*pid, TRACER_NAME) ||
      (strcmp(stat.comm, WATCHDOG_NAME) == 0 && is_own_child(stat.parent_pid, TRACER_NAME)))
    return ERROR(error, -EINVAL, "process %u is the agent itself, which cannot stop itself", *pid);
  if (is_transport(*pid))
    return ERROR(error, -EINVAL,
                 "process %u carries a connection to this agent, which stopping it would cut",
                 *pid);
  return 0;
}
