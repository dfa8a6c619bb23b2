// The harness is the kernel: it writes the input's records into small rings, also in the middle of
// a pass. Each must come out once, unchanged and in time order, and is then parsed. As from the
// kernel, a record's size is true and a multiple of 8; all else in it is the input's.
#include "backends/sampler/perf/record.h"
#include "backends/sampler/perf/rings.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include <assert.h>

enum {
  RING_COUNT = 4,
  RING_BYTES = KIB,
};

struct kernel {
  struct rings rings;
  struct perf_event_mmap_page pages[RING_COUNT];
  uint8_t *data[RING_COUNT];
  struct buffer unread[RING_COUNT];
  uint64_t fixed_period;
  bool is_in_pass;
};

static void write_record(struct kernel *kernel, size_t index, struct cursor *input) {
  struct perf_event_header header = {.type = cursor_u8(input)};
  header.misc = cursor_u16(input);
  struct cursor body = input_piece(input);
  header.size = (uint16_t)(sizeof header + (MIN(cursor_left(&body), RING_BYTES) + 7) / 8 * 8);
  struct perf_event_mmap_page *page = &kernel->pages[index];
  if (page->data_head - page->data_tail + header.size > RING_BYTES)
    return;
  uint8_t record[RING_BYTES] = {0};
  memcpy(mempcpy(record, &header, sizeof header), body.at, cursor_left(&body));
  for (size_t i = 0; i < header.size; i++)
    kernel->data[index][page->data_head++ % RING_BYTES] = record[i];
  buffer_append(&kernel->unread[index], record, header.size);
}

static void assert_inside(struct cursor record, const void *part, size_t size) {
  const uint8_t *start = part;
  assert(!size ||
         (start >= record.at && start <= record.end && size <= (size_t)(record.end - start)));
}

static void check_record(struct cursor bytes, uint64_t fixed_period) {
  // A copy of the exact size, so that a read past the record is caught.
  size_t size = cursor_left(&bytes);
  AUTO_FREE uint8_t *copy = malloc(size);
  assert(copy);
  bytes = cursor_make(memcpy(copy, bytes.at, size), size);
  struct perf_record record;
  if (!perf_record_parse(bytes, fixed_period, &record))
    return;
  if (record.type == PERF_RECORD_SAMPLE) {
    const struct raw_sample *raw = &record.sample.raw;
    assert_inside(bytes, raw->kernel_chain, raw->kernel_depth * 8);
    assert_inside(bytes, raw->user.chain, raw->user.chain_depth * 8);
    if (raw->user_state != USER_STATE_NONE)
      assert_inside(bytes, raw->user.stack, raw->user.stack_size);
  } else if (record.type == PERF_RECORD_MMAP2) {
    assert(record.mapping.start < record.mapping.end);
    assert_inside(bytes, record.mapping.path, strlen(record.mapping.path) + 1);
  } else if (record.type == PERF_RECORD_COMM) {
    assert_inside(bytes, record.comm.name, strlen(record.comm.name) + 1);
  }
}

static void read_record(struct kernel *kernel) {
  struct rings *rings = &kernel->rings;
  if (!kernel->is_in_pass)
    rings_begin_pass(rings);
  struct cursor record;
  const struct ring *ring = rings_peek(rings, &record);
  kernel->is_in_pass = ring;
  if (!ring)
    return;
  for (const struct ring *other = rings->all; other < rings->all + RING_COUNT; other++)
    assert(other->tail >= other->head || ring->next_time_ns <= other->next_time_ns);
  struct buffer *unread = &kernel->unread[ring - rings->all];
  size_t size = cursor_left(&record);
  assert(size && size <= unread->size && memcmp(record.at, unread->data, size) == 0);
  check_record(record, kernel->fixed_period);
  buffer_consume(unread, size);
  rings_pop(rings);
  assert(ring->page->data_head - ring->page->data_tail == unread->size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct cursor input = cursor_make(data, size);
  struct ring all[RING_COUNT], *heap[RING_COUNT];
  uint8_t joined[RING_BYTES];
  struct kernel kernel = {{.all = all, .count = RING_COUNT, .heap = heap, .joined = joined}};
  kernel.fixed_period = cursor_u8(&input) % 2;
  uint64_t start = cursor_u8(&input) * UINT64_C(8);
  for (size_t i = 0; i < RING_COUNT; i++) {
    kernel.data[i] = calloc(1, RING_BYTES);
    kernel.pages[i].data_head = kernel.pages[i].data_tail = start;
    all[i] = (struct ring){
        .page = &kernel.pages[i], .data = kernel.data[i], .size = RING_BYTES, .tail = start};
  }
  while (cursor_left(&input)) {
    size_t choice = cursor_u8(&input) % (2 * RING_COUNT);
    if (choice < RING_COUNT)
      write_record(&kernel, choice, &input);
    else
      read_record(&kernel);
  }
  // The pass that is under way, then one for what was written during it.
  for (int pass = 0; pass < 2; pass++)
    do
      read_record(&kernel);
    while (kernel.is_in_pass);
  for (size_t i = 0; i < RING_COUNT; i++) {
    assert(!kernel.unread[i].size);
    buffer_free(&kernel.unread[i]);
    free(kernel.data[i]);
  }
  return 0;
}
