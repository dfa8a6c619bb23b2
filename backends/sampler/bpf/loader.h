// Loads the embedded programs. The verifier takes milliseconds, so these run in a helper and send
// descriptors back. Nothing is pinned: the kernel unloads it all when those are closed.
#pragma once

#include "backends/sampler/bpf/programs/records.h"
#include "helper/call.h"

// The descriptors of bpf_load_sampler's answer. Those of the tracepoints follow.
enum {
  BPF_FD_WORKSPACES,
  BPF_FD_TO_RUNTIMES,
  BPF_FD_PROGRAM,
  BPF_FD_RING,
  BPF_FD_CONTROL,
  BPF_FD_PROCESSES,
  BPF_FD_THREADS,
  BPF_FD_PLANS,
  BPF_FD_NOTES,
  BPF_FD_MAPPING_PROGRAM,
  BPF_FD_EXIT_PROGRAM,
  // These five come only by wall clock.
  BPF_FD_SCHEDULED,
  BPF_FD_FROM_WAKING,
  BPF_FD_WAKING_PROGRAM,
  BPF_FD_FROM_RESUMING,
  BPF_FD_RESUMING_PROGRAM,
  // And these two only for probes with page faults.
  BPF_FD_FROM_FAULT = BPF_FD_SCHEDULED,
  BPF_FD_FAULT_PROGRAM,
};

struct bpf_load_request {
  struct settings settings; // the loader fills in the layout
  bool wants_verifier_log;
};

struct bpf_runtime_request {
  uint32_t kind;
  struct settings settings;
};

// Has the program of that name loaded with the type that the probes need, if there are any.
void bpf_retype_for_probes(const char *name, const struct settings *settings);

// After a failure, the answer of either is a sentence.
helper_procedure bpf_load_sampler;
// Takes copies of the descriptors that bpf_runtime_fds gives, and answers with descriptors to keep,
// that of its memo first.
helper_procedure bpf_load_runtimes;
void bpf_runtime_fds(const struct helper_fds *sampler, const struct settings *settings,
                     struct helper_fds *copies);
