#include "bench/event_switch.h"

#include "base/array.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

// Takes over `fd`, or reports why there is none.
static int keep(struct event_switch *events, int fd, struct error *error) {
  if (fd < 0)
    return ERROR(error, -errno, "cannot reach the profiler's events: %m");
  if (ARRAY_RESERVE(events->fds, events->capacity, events->count + 1) < 0) {
    close(fd);
    return ERROR(error, -ENOMEM, "out of memory");
  }
  events->fds[events->count++] = fd;
  return 0;
}

int event_switch_add(struct event_switch *events, int fd, struct error *error) {
  return keep(events, fcntl(fd, F_DUPFD_CLOEXEC, 0), error);
}

int event_switch_borrow(struct event_switch *events, const struct bench_process *process,
                        struct error *error) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%d/fd", process->pid);
  DIR *folder = opendir(path);
  if (!folder)
    return keep(events, -1, error);
  int result = 0;
  for (const struct dirent *entry; result == 0 && (entry = readdir(folder));) {
    char target[32] = "";
    if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 &&
        strcmp(target, "anon_inode:[perf_event]") == 0)
      result =
          keep(events,
               (int)syscall(SYS_pidfd_getfd, process->pid_fd, strtol(entry->d_name, NULL, 10), 0),
               error);
  }
  closedir(folder);
  return result == 0 && !events->count ? ERROR(error, -ENOENT, "%s has no events", process->name)
                                       : result;
}

void event_switch_set(const struct event_switch *events, bool is_on) {
  for (size_t i = 0; i < events->count; i++)
    ioctl(events->fds[i], is_on ? PERF_EVENT_IOC_ENABLE : PERF_EVENT_IOC_DISABLE, 0);
}

void event_switch_free(struct event_switch *events) {
  while (events->count)
    close(events->fds[--events->count]);
  free(events->fds);
  *events = (struct event_switch){0};
}
