// Starting a child of the agent. It gets default signal dispositions, an empty signal mask, a
// session of its own and only the descriptors named for it, and it dies with the agent.
#pragma once

#include "process/reaper.h"

enum {
  SPAWN_MAX_FDS = 8
};

struct spawn_options {
  char *const *arguments; // the first is looked up in PATH
  const int *fds;         // become 0, 1, 2 and so on; -1 stands for /dev/null
  size_t fd_count;
  bool held; // wait for spawn_release just before the exec
  reaper_handler *status_changed;
  void *context;
  // May be NULL. Runs in the child, with its descriptors in place, before any wait for release.
  // A negative errno fails the exec.
  int (*prepare)(void *context);
  char *const *environment; // NULL for the agent's own
};

struct child {
  uint32_t pid;
  int gate_fd; // readable once the exec has succeeded or failed
};

// Lifts the agent's own descriptor limit to its maximum. Children get the original one.
void spawn_raise_fd_limit(void);

// From `size` bytes in which a NUL follows each argument. The array points into them, and is the
// caller's to free. NULL if there is no memory.
char **spawn_split_arguments(const void *packed, size_t size);
// A pipe to or from a child. Our end never blocks. Either end that is set is the caller's to close,
// even after a failure.
int spawn_pipe(int *ours, int *theirs, bool we_write);

int spawn_child(const struct spawn_options *options, struct child *child);
void spawn_release(const struct child *child);
// 0 once the exec has succeeded, -EAGAIN before it, or the reason for its failure.
int spawn_exec_result(const struct child *child);
// To the child and whatever it has started. Only until it is reaped.
void spawn_signal(const struct child *child, int signal);
