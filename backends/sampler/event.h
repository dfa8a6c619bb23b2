// What to sample: a request's event and rate, checked against what this kernel and user allow.
#pragma once

#include "base/error.h"
#include "proto/profile.pb.h"
#include <linux/perf_event.h>

struct event {
  struct perf_event_attr attributes; // for taking samples
  sonde_ProfileStarted description;
  uint32_t expected_hz; // on one busy CPU
};

int event_choose(const sonde_ProfileRequest *request, struct event *event, struct error *error);
// Makes sure that the event can be had on `cpu`.
int event_check_cpu(const struct event *event, unsigned cpu, struct error *error);

enum {
  // Also what tells a sample of a switch from one of the clock.
  SWITCH_COPY_BYTES = 32 * 1024
};

// By wall clock, an event that takes the stack at a few of the context switches, for the waits that
// are too short to be read from outside. It needs the right to sample the kernel.
struct perf_event_attr event_for_switches(const struct event *event);

// An event that counts nothing, with the record layout of all of the sampler's events.
struct perf_event_attr event_dummy(void);
// Makes an event also report mappings, forks, execs, names and exits.
void event_add_sideband(struct perf_event_attr *attributes);

// A sentence for a refusal to open an event on `subject`, such as "process 12". Returns `result`.
int event_explain(int result, const char *subject, bool is_task, struct error *error);
