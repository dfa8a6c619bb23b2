// How much memory the BPF source takes, from the number of CPUs and the rate.
#pragma once

#include "base/macros.h"

// Limit: the ring of the BPF source, which all CPUs share. Past it: samples are lost, and counted.
#define LIMIT_BPF_RING_BYTES (8 * MIB)

struct bpf_wishes {
  uint32_t cpu_count, hz;
  uint64_t most_bytes; // in all
};

struct bpf_sizes {
  uint32_t ring_bytes, workspace_count; // powers of two
  uint64_t map_bytes;                   // what the kernel holds besides the ring
};

// The least sizes if even those take more than `most_bytes`.
struct bpf_sizes bpf_sizes_choose(const struct bpf_wishes *wishes);
