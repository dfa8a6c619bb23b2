#include "backends/sampler/bpf/sizing.h"

#include "backends/sampler/bpf/programs/records.h"

enum {
  USUAL_SAMPLE_BYTES = 6 * KIB,
  WANTED_MS = 64, // how long the ring should take to fill
  LEAST_RING_BYTES = 256 * KIB,
  // The deepest stacks then reach the agent's cache within two reads.
  USUAL_RING_BYTES = LIMIT_BPF_STACK_BYTES,
  LEAST_WORKSPACES = 4,
  CPU_BYTES = 5 * KIB,
  BUCKET_BYTES = 16, // of a hash map, for each entry that it could hold
  TABLES_BYTES = (LIMIT_BPF_PROCESSES + LIMIT_BPF_RUNTIME_PROCESSES) * BUCKET_BYTES + 64 * KIB,
};

static uint64_t map_bytes(uint32_t cpu_count, uint32_t workspace_count) {
  return TABLES_BYTES + (uint64_t)cpu_count * CPU_BYTES + workspace_count * WORKSPACE_BYTES;
}

struct bpf_sizes bpf_sizes_choose(const struct bpf_wishes *wishes) {
  uint32_t cpus = wishes->cpu_count, workspaces = LEAST_WORKSPACES;
  // A sample holds one for microseconds, so a large machine needs few.
  uint32_t enough = MIN(MAX(MIN(cpus, 16U), cpus / 16), (uint32_t)MOST_WORKSPACES);
  while (workspaces < enough && map_bytes(cpus, 2 * workspaces) <= wishes->most_bytes / 2)
    workspaces *= 2;
  struct bpf_sizes sizes = {USUAL_RING_BYTES, workspaces, map_bytes(cpus, workspaces)};
  uint64_t wanted = (uint64_t)wishes->hz * cpus * USUAL_SAMPLE_BYTES * WANTED_MS / 1000;
  while (sizes.ring_bytes < MIN(wanted, LIMIT_BPF_RING_BYTES))
    sizes.ring_bytes *= 2;
  while (sizes.ring_bytes > LEAST_RING_BYTES &&
         sizes.ring_bytes + sizes.map_bytes > wishes->most_bytes)
    sizes.ring_bytes /= 2;
  return sizes;
}
