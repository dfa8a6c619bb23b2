#include "backends/sampler/bpf/ring.h"

#include "backends/sampler/bpf/programs/records.h"
#include "backends/sampler/bpf/system.h"
#include <errno.h>
#include <linux/bpf.h>

enum {
  CACHE_LINE_BYTES = 64,
  PREFETCHED_BYTES = 512,
};

// The kernel maps the data twice in a row, so that no record wraps. Pages count as resident each
// time that they are mapped, so of the second copy only as much is taken as a record can reach.
int bpf_ring_open(struct bpf_ring *ring, int fd, size_t size) {
  size_t page = (size_t)getpagesize();
  ring->size = size;
  ring->mapped_size = page + size + (WORKSPACE_BYTES + page - 1) / page * page;
  if (!(ring->consumed = bpf_system_map(fd, 0, page, true)) ||
      !(ring->produced = bpf_system_map(fd, page, ring->mapped_size, false)))
    return -errno;
  ring->data = (const uint8_t *)ring->produced + page;
  return 0;
}

void bpf_ring_close(struct bpf_ring *ring) {
  bpf_system_unmap(ring->consumed, (size_t)getpagesize());
  bpf_system_unmap(ring->produced, ring->mapped_size);
  *ring = (struct bpf_ring){0};
}

void bpf_ring_begin_pass(struct bpf_ring *ring) {
  ring->goal = __atomic_load_n(ring->produced, __ATOMIC_ACQUIRE);
}

static const uint8_t *ring_at(const struct bpf_ring *ring, uint64_t position) {
  return ring->data + (position & (ring->size - 1));
}

static uint32_t next_length(const struct bpf_ring *ring) {
  return __atomic_load_n((const uint32_t *)ring_at(ring, ring->position), __ATOMIC_ACQUIRE);
}

static uint64_t position_after(const struct bpf_ring *ring, uint32_t length) {
  return ring->position + BPF_RINGBUF_HDR_SZ + (length + 7) / 8 * 8;
}

int bpf_ring_peek(const struct bpf_ring *ring, struct cursor *record) {
  if (ring->position >= ring->goal)
    return 0;
  uint32_t length = next_length(ring);
  if (length & BPF_RINGBUF_BUSY_BIT)
    return -EAGAIN;
  *record = cursor_make(ring_at(ring, ring->position) + BPF_RINGBUF_HDR_SZ, length);
  // It was written long ago or by another core, and the walk jumps about in it.
  const uint8_t *next = ring_at(ring, position_after(ring, length));
  for (size_t offset = 0; offset < PREFETCHED_BYTES; offset += CACHE_LINE_BYTES)
    __builtin_prefetch(next + offset);
  return 1;
}

void bpf_ring_pop(struct bpf_ring *ring) {
  ring->position = position_after(ring, next_length(ring));
  __atomic_store_n(ring->consumed, ring->position, __ATOMIC_RELEASE);
}
