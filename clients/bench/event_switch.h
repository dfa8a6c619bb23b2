// Switches the perf events of a running profiler on and off from outside, within microseconds. It
// works alike for sonde and perf, through copies of their descriptors.
#pragma once

#include "base/error.h"
#include "bench/process.h"

// Zeroed has no events.
struct event_switch {
  int *fds;
  size_t count, capacity;
};

// Adds a copy of one descriptor of our own.
int event_switch_add(struct event_switch *events, int fd, struct error *error);
// Adds a copy of each event that a child holds.
int event_switch_borrow(struct event_switch *events, const struct bench_process *process,
                        struct error *error);
void event_switch_set(const struct event_switch *events, bool is_on);
void event_switch_free(struct event_switch *events);
