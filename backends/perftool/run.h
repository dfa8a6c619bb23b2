// One run of perf, from its request to the end of its stream.
#pragma once

#include "proto/perftool.pb.h"
#include "sonde/backend.h"

#define PERF_MISSING_TEXT                                                                          \
  "perf is not in the agent's PATH; install it (linux-perf on Debian, linux-tools-generic on "     \
  "Ubuntu, perf on Fedora)"

enum perf_form {
  PERF_FORM_COLLECT,
  PERF_FORM_STREAM,
};

void perf_runs_init(const struct sonde_host *given);
// Each completes its call, now or later.
void perf_run_start(struct sonde_call *call, const sonde_PerfRequest *request, enum perf_form form);
void perf_run_stop(struct sonde_call *call, const sonde_PerfStopRequest *request);
