#include "process/usage.h"

#include <fcntl.h>
#include <stdio.h>

int thread_usage_open(uint32_t pid, uint32_t tid) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/task/%u/schedstat", pid, tid);
  return open(path, O_RDONLY | O_CLOEXEC);
}

struct thread_usage thread_usage_reread(int fd) {
  char text[96] = "", *at = text;
  if (fd < 0 || pread(fd, text, sizeof text - 1, 0) <= 0)
    return (struct thread_usage){0};
  uint64_t fields[3];
  for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
    fields[i] = strtoull(at, &at, 10);
  return (struct thread_usage){fields[0], fields[2], fields[1]};
}

struct thread_usage thread_usage_read(uint32_t pid, uint32_t tid) {
  AUTO_CLOSE int fd = thread_usage_open(pid, tid);
  return thread_usage_reread(fd);
}
