// The perf events that run the sampling program: one for each CPU, whatever runs there. No task has
// an event of its own, so a context switch costs nothing and a thread needs no descriptor.
#pragma once

#include "backends/sampler/bpf/programs/records.h"
#include "backends/sampler/event.h"
#include "process/procfs.h"

// Zeroed is empty.
struct bpf_events {
  struct bpf_event *all;
  size_t count, capacity;
  unsigned next_cpu;
  struct cpu_list covered;
  uint64_t period_ns; // of a clock; 0 for other events
  size_t stale_count; // of the first events, which do not have that period yet
};

// Tells the programs how to count this event.
void bpf_events_describe(const struct event *event, struct settings *settings);

// -EAGAIN until each of the CPUs has its events.
int bpf_events_open_next(struct bpf_events *events, const struct event *event,
                         const struct cpu_list *cpus, int program_fd, struct error *error);
// Closes the events of CPUs that are offline, and has those that are new opened next.
void bpf_events_keep_to(struct bpf_events *events, const struct cpu_list *online);
void bpf_events_set_period(struct bpf_events *events, uint64_t period_ns);
// Each is false when nothing is left. Once an event is closed, its last sample is in the ring.
bool bpf_events_retime_next(struct bpf_events *events);
bool bpf_events_close_next(struct bpf_events *events);
