// The backend's system calls: starting perf confined, and the pipes that reach it.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "process/spawn.h"

// The agent's ends, which never block. -1 where closed.
struct perf_child {
  struct child child;
  int output_fd, errors_fd;
  int acknowledge_fd; // gets data once perf is attached
  int control_fd;     // stays open, as perf takes its closing for an error
};

#define PERF_CHILD_NONE ((struct perf_child){{0, -1}, -1, -1, -1, -1})

// `arguments` each end with a NUL. With an `output_fd` other than -1, perf writes there.
int perf_child_start(const struct buffer *arguments, int output_fd, bool needs_tracefs,
                     reaper_handler *status_changed, void *context, struct perf_child *perf);
void perf_child_close(struct perf_child *perf);

// Returns the size, 0 at the end, or -EAGAIN.
ssize_t perf_pipe_read(int fd, void *out, size_t size);
// Whether perf could write to a descriptor that a client passed.
int perf_descriptor_check(int fd, struct error *error);
// An open cgroup's path below its mount, which is how perf names it.
int perf_cgroup_name(int cgroup_fd, char *out, size_t out_size, struct error *error);
// Gives back the whole pages in a range of allocated memory whose contents are no longer needed.
void perf_memory_release(uint8_t *start, const uint8_t *end);
int perf_random(void *out, size_t size);
bool perf_pmu_exists(const char *name);
bool perf_may_sample_kernel(void);
bool perf_is_installed(void);
