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
  BPF_RUNTIME_FDS, // the request of bpf_load_runtimes has copies of these
  BPF_FD_RING = BPF_RUNTIME_FDS,
  BPF_FD_CONTROL,
  BPF_FD_PROCESSES,
  BPF_FD_THREADS,
  BPF_FD_PLANS,
  BPF_FD_NOTES,
  BPF_FD_MAPPING_PROGRAM,
  BPF_FD_EXIT_PROGRAM,
  BPF_FD_FIRST_TRACEPOINT,
};

struct bpf_load_request {
  struct settings settings; // the loader fills in the layout
  bool wants_verifier_log;
};

struct bpf_runtime_request {
  uint32_t kind;
  struct settings settings;
};

// After a failure, the answer of either is a sentence.
helper_procedure bpf_load_sampler;
// Answers with descriptors to keep, that of its memo first.
helper_procedure bpf_load_runtimes;
