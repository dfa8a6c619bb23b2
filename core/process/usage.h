// How much a thread has run, from the scheduler's own account.
#pragma once

#include "base/macros.h"

// Zeroes if the thread is gone, or the kernel keeps no such figures.
struct thread_usage {
  uint64_t cpu_ns;   // exact only while the thread is off its CPU
  uint64_t turns;    // how often it has been given one
  uint64_t delay_ns; // that it has waited for one, up to its last turn
};

struct thread_usage thread_usage_read(uint32_t pid, uint32_t tid);
// The same, through a descriptor that is kept. -1 if it cannot be opened.
int thread_usage_open(uint32_t pid, uint32_t tid);
struct thread_usage thread_usage_reread(int fd);

// The CPU time counts too: a thread can be woken before it has left its CPU, and so gain no turn.
static inline bool thread_usage_equals(struct thread_usage a, struct thread_usage b) {
  return a.turns == b.turns && a.cpu_ns == b.cpu_ns;
}
