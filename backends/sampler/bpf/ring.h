// The agent's end of the ring that all CPUs share. Records are read in place.
#pragma once

#include "base/cursor.h"

// Zeroed is closed.
struct bpf_ring {
  uint64_t *consumed;
  const uint64_t *produced;
  const uint8_t *data;
  size_t size, mapped_size;
};

struct bpf_ring_reader {
  uint64_t position, goal;
};

int bpf_ring_open(struct bpf_ring *ring, int fd, size_t size);
void bpf_ring_close(struct bpf_ring *ring);

// Starts a pass over all that has been written so far.
void bpf_ring_begin_pass(const struct bpf_ring *ring, struct bpf_ring_reader *reader);
// Returns 1 with the next record, 0 at the end of the pass, or -EAGAIN if a CPU is still writing
// it.
int bpf_ring_peek(const struct bpf_ring *ring, const struct bpf_ring_reader *reader,
                  struct cursor *record);
// Steps over that record.
void bpf_ring_pop(const struct bpf_ring *ring, struct bpf_ring_reader *reader);
// Gives the space before a position back to the kernel.
void bpf_ring_release(struct bpf_ring *ring, uint64_t position);
