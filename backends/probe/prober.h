// A source of samples whose events are uprobes. It finds the target's files, keeps a mode's probes
// in them within a budget, and has the sampler's BPF source follow the target and copy stacks.
#pragma once

#include "backends/probe/files.h"
#include "sonde/backend.h"

// Before any capture.
void prober_set_sampler(const struct source_type *given);

// Completes the call, as capture_start. `program` is that of a held command, or "". The request's
// source "perf" asks for perf events even where the kernel has links.
void prober_start(const struct sonde_host *host, struct sonde_call *call,
                  const sonde_ProfileRequest *request, const char *program, struct probe_mode *mode,
                  const void *options);
// Whether this agent may hope to attach probes here.
int prober_check(struct error *error);
// Adds what copying a sample's stack took to a group's cost, and returns that.
uint64_t prober_charge_stack(struct prober *prober, size_t group, const struct raw_sample *raw);
