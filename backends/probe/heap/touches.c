#include "backends/probe/heap/touches.h"

#include "base/hash.h"

// Limit: touched pages that are followed before any is passed over. Past it: new ones are sampled
// ever more sparsely, and weighted to match.
#define LIMIT_HEAP_UNSAMPLED_TOUCHES 2048U

enum {
  TOUCHES_PER_DOUBLING = 1024,
  MOST_DOUBLINGS = 30,
};

uint64_t heap_touch_multiple(const struct heap_capture *capture, uint64_t time_ns) {
  if (capture->touch_count < LIMIT_HEAP_UNSAMPLED_TOUCHES)
    return 1;
  uint64_t doublings = (capture->touch_count - LIMIT_HEAP_UNSAMPLED_TOUCHES) / TOUCHES_PER_DOUBLING;
  uint64_t multiple = UINT64_C(2) << MIN(doublings, (uint64_t)MOST_DOUBLINGS);
  return doublings < MOST_DOUBLINGS && hash_u64(time_ns) % multiple == 0 ? multiple : 0;
}

static uint64_t page_of(uint64_t address) {
  return address / (uint64_t)getpagesize();
}

struct heap_touch *heap_touch_at(const struct heap_process *process, uint64_t address) {
  return table_get(&process->touches, page_of(address));
}

static void forget(struct heap_capture *capture, struct heap_process *process,
                   struct heap_touch *touch) {
  table_remove(&process->touches, page_of(touch->address));
  list_remove(&touch->link);
  free(touch);
  capture->touch_count--;
}

void heap_touch_add(struct heap_capture *capture, struct heap_process *process,
                    const struct sample *sample, uint64_t address, uint64_t pages) {
  struct sample_source *source = capture->prober.source;
  struct heap_touch *touch = malloc(sizeof *touch);
  if (!touch || table_put(&process->touches, page_of(address), touch) < 0) {
    free(touch);
    source_lose(source, "no_memory", 1);
    return;
  }
  *touch = (struct heap_touch){.id = ++capture->last_id, .address = address};
  list_append(process->all_touches.next, &touch->link);
  capture->touch_count++;
  if (profile_stream_add(source->pipeline->stream, sample,
                         (uint32_t)MIN(pages, (uint64_t)UINT32_MAX)))
    HEAP_SEND(capture, TOUCH, HeapTouch, touch->id, process->number,
              heap_wire_time(capture, sample->header.time_ns), address);
  else
    forget(capture, process, touch);
}

void heap_touch_update(struct heap_capture *capture, struct heap_process *process,
                       struct heap_touch *touch, uint64_t bytes, struct page_census census) {
  if (bytes && bytes == touch->bytes && census.content == touch->census.content &&
      census.block_bytes == touch->census.block_bytes && census.is_free == touch->census.is_free)
    return;
  HEAP_SEND(capture, PAGE, HeapPage, touch->id, bytes, census.content, census.block_bytes,
            census.is_free);
  if (!bytes) {
    forget(capture, process, touch);
    return;
  }
  touch->bytes = bytes;
  touch->census = census;
  // A page at the end of a heap may not have its lasting blocks yet, so it is looked at again soon.
  if (census.content != sonde_HeapContent_HEAP_CONTENT_UNKNOWN && !census.block_bytes) {
    list_remove(&touch->link);
    list_append(process->all_touches.next, &touch->link);
  }
}

void heap_touches_free(struct heap_capture *capture, struct heap_process *process) {
  LIST_FOR_EACH (link, &process->all_touches)
    forget(capture, process, CONTAINER_OF(link, struct heap_touch, link));
  table_free(&process->touches);
}
