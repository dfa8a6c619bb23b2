// An agent of the benchmark's own with one recorder, measured from outside.
#pragma once

#include "bench/suite.h"
#include "proto/recorder.pb.h"

// The caller zeroes it and fills in the first part.
struct recorder_run {
  sonde_RecorderStart settings;
  const char *state_size; // NULL for no state folder

  struct bench_agent agent;
  char state_name[32];
  const struct bench *bench;
};

// Returns once it is sampling.
int recorder_run_start(struct bench *bench, struct recorder_run *run, struct error *error);
void recorder_run_free(struct recorder_run *run);

// Of the agent and its helper. The memory is the agent's, with its rings.
uint64_t recorder_run_cpu_ns(const struct recorder_run *run);
uint64_t recorder_run_memory_bytes(const struct recorder_run *run);
unsigned recorder_run_descriptors(const struct recorder_run *run);

int recorder_run_describe(struct recorder_run *run, sonde_Recorder *recorder, struct error *error);

struct dumped {
  uint64_t time_ns; // that the samples stand for
  double whole_percent;
  size_t unreadable_modules;
};

// Over a connection of its own. A `from_unix_ns` of 0 is all of the history.
int recorder_run_dump(const struct recorder_run *run, uint64_t from_unix_ns, uint64_t to_unix_ns,
                      struct dumped *dumped, struct error *error);
