// The one caller of waitpid. It routes each wait status to whoever watches that pid, and reaps
// the children that nobody watches any more.
#pragma once

#include "base/macros.h"

// `status` is as from waitpid. A status that ends the process also ends the watch.
typedef void reaper_handler(void *context, uint32_t pid, int status);

// Blocks SIGCHLD and takes it through the reactor.
int reaper_init(void);
void reaper_deinit(void);

// For a handler that is told of a child's end: the CPU time of it and of the children it reaped.
uint64_t reaper_child_cpu_ns(void);

struct reaped_child {
  uint32_t pid;
  uint64_t cpu_ns, kernel_ns; // with those of the children that it reaped
};

// NULL unless it is among the last few. Valid in this turn.
const struct reaped_child *reaper_find_reaped(uint32_t pid);

// Returns -EEXIST if the pid already has a watcher or a tracer.
int reaper_watch(uint32_t pid, reaper_handler *handler, void *context);
void reaper_forget(uint32_t pid);

// A thread's tracer has a slot of its own, because the agent's own child can also be traced. Stops
// go to the tracer alone; the end goes to the tracer and then to the watcher.
// Returns -EEXIST if another part of the agent is tracing the thread.
int reaper_trace(uint32_t tid, reaper_handler *handler, void *context);
void reaper_untrace(uint32_t tid);
