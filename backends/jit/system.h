// The backend's system calls. Nothing here blocks.
#pragma once

#include "backends/jit/channel.h"
#include "base/error.h"
#include "process/reaper.h"

enum {
  EXECUTOR_FD_COUNT = CHANNEL_FD + 1
};

struct executor {
  uint32_t pid;               // 0 once reaped
  int fds[EXECUTOR_FD_COUNT]; // the agent's ends of its standard streams and of the channel
};

struct executor_usage {
  uint64_t resident_bytes;
  uint32_t threads;
};

// Leaves in `path`, of PATH_MAX bytes, the program that lies next to the agent.
int jit_system_find(char *path, struct error *error);
int jit_system_start(struct executor *executor, reaper_handler *status_changed, void *context,
                     struct error *error);
void jit_system_close(int *fd);
// To the main thread.
void jit_system_signal(const struct executor *executor, int signal);
// Zeros if unknown.
struct executor_usage jit_system_usage(const struct executor *executor);

// These return a size or a negative errno.
ssize_t jit_system_read(int fd, void *out, size_t size);
ssize_t jit_system_write(int fd, const void *data, size_t size);
ssize_t jit_system_send(const struct executor *executor, const struct channel_header *header,
                        const void *body, size_t size);

bool jit_system_has_seccomp(void);
bool jit_system_has_landlock(void);
