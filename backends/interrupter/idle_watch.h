// Tells that a blocked thread has not run since, at a fraction of the cost of reading its state.
// Most threads of most programs are idle, and each tick visits them all.
#pragma once

#include "process/usage.h"

struct idle_watch {
  int fd;
  struct thread_usage usage; // from before the thread's state was last read
  bool is_blocked;           // by that reading
};

#define IDLE_WATCH_NONE ((struct idle_watch){.fd = -1})

// False if the thread's state has to be read, which idle_watch_learn must then be told.
bool idle_watch_holds(struct idle_watch *watch);
void idle_watch_learn(struct idle_watch *watch, uint32_t pid, uint32_t tid, bool is_blocked);
void idle_watch_end(struct idle_watch *watch);
