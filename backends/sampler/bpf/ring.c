#include "backends/sampler/bpf/ring.h"

#include "backends/sampler/bpf/programs/records.h"
#include "ebpf/system.h"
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

void bpf_ring_begin_pass(const struct bpf_ring *ring, struct bpf_ring_reader *reader) {
  reader->goal = __atomic_load_n(ring->produced, __ATOMIC_ACQUIRE);
}

static const uint8_t *ring_at(const struct bpf_ring *ring, uint64_t position) {
  return ring->data + (position & (ring->size - 1));
}

static uint32_t length_at(const struct bpf_ring *ring, uint64_t position) {
  return __atomic_load_n((const uint32_t *)ring_at(ring, position), __ATOMIC_ACQUIRE);
}

static uint64_t space_for(uint32_t length) {
  return BPF_RINGBUF_HDR_SZ + (length + 7) / 8 * 8;
}

int bpf_ring_peek(const struct bpf_ring *ring, const struct bpf_ring_reader *reader,
                  struct cursor *record) {
  if (reader->position >= reader->goal)
    return 0;
  uint32_t length = length_at(ring, reader->position);
  if (length & BPF_RINGBUF_BUSY_BIT)
    return -EAGAIN;
  *record = cursor_make(ring_at(ring, reader->position) + BPF_RINGBUF_HDR_SZ, length);
  // It was written long ago or by another core, and the walk jumps about in it.
  const uint8_t *next = ring_at(ring, reader->position + space_for(length));
  for (size_t offset = 0; offset < PREFETCHED_BYTES; offset += CACHE_LINE_BYTES)
    __builtin_prefetch(next + offset);
  return 1;
}

void bpf_ring_pop(const struct bpf_ring *ring, struct bpf_ring_reader *reader) {
  reader->position += space_for(length_at(ring, reader->position));
}

void bpf_ring_release(struct bpf_ring *ring, uint64_t position) {
  __atomic_store_n(ring->consumed, position, __ATOMIC_RELEASE);
}
