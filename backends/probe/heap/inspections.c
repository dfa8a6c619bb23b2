#include "backends/probe/heap/inspections.h"

#include "backends/probe/heap/allocators.h"
#include "backends/probe/heap/blocks.h"
#include "backends/probe/heap/inspect.h"
#include "backends/probe/heap/touches.h"
#include "backends/probe/links.h"
#include "base/clock.h"

// Limit: the time between two inspections of a process, which is shorter while it is young. Past
// it: the next one starts.
#define LIMIT_HEAP_INSPECTION_INTERVAL_MS 250U
// Limit: the share of a core that inspections take, in percent. Past it: they are fewer.
#define LIMIT_HEAP_INSPECTION_PERCENT 3U

enum {
  LEAST_INTERVAL_MS = 20,
  INTERVALS_PER_AGE = 20,
  PAGE_BYTES = 4096,
  ROOT_SEARCHES = 16,
  NOTABLE_GROWTH_BYTES = MIB,
};

_Static_assert(sizeof(struct inspection) +
                       LIMIT_HEAP_INSPECTED_BLOCKS * sizeof(struct inspected_block) +
                       LIMIT_HEAP_INSPECTED_TOUCHES * sizeof(struct inspected_touch) <=
                   HELPER_REQUEST_BYTES,
               "a request fits in one message");

static bool may_have_missed_free(const struct heap_capture *capture,
                                 const struct heap_block *block) {
  return block->born_ns < capture->missed_ns[block->pieces ? HEAP_GROUP_MMAP : HEAP_GROUP_MALLOC];
}

static void apply_block(struct heap_capture *capture, struct heap_process *process,
                        const struct inspected_block *found, uint64_t time_ns) {
  struct heap_block *block = table_get(&process->blocks, found->address);
  if (!block || block->id != found->id)
    block = heap_mapping_at(process, found->address);
  if (!block || block->id != found->id || !found->is_known)
    return;
  // An allocator gives back only pages that hold no block.
  bool has_gone = block->was_resident && !found->resident_bytes;
  if (may_have_missed_free(capture, block) && (found->is_free || has_gone)) {
    heap_block_free(capture, process, block, time_ns, sonde_HeapEvidence_HEAP_EVIDENCE_INSPECTION);
    return;
  }
  block->has_words = found->has_words;
  memcpy(block->words, found->words, sizeof block->words);
  // The pages at the ends of a large block may be its neighbours' doing.
  block->was_resident = found->resident_bytes > (block->pieces ? 0 : block->size / 2);
  uint64_t bytes = found->resident_bytes;
  if (bytes == found->size)
    bytes = MIN(heap_footprint(block->allocator, block->size), block->size + PAGE_BYTES);
  if (bytes != block->resident_bytes)
    HEAP_SEND(capture, RESIDENT, HeapResident, block->id, block->resident_bytes = bytes);
}

// Says what the process has that cannot be seen, and returns whether there is any.
static bool name_hidden_heaps(struct heap_capture *capture, const struct heap_process *process,
                              uint64_t anonymous_bytes) {
  struct profile_stream *stream = capture->prober.source->pipeline->stream;
  const struct probe_process *probed = table_get(&capture->prober.processes, process->pid);
  if (!probed || !capture->prober.is_settled)
    return false;
  bool has_allocator = false, has_runtime = false;
  TABLE_FOR_EACH (entry, &probed->files) {
    const struct heap_file *file = ((const struct probe_file *)entry->value)->data;
    has_allocator |= file && file->allocator;
    has_runtime |= file && file->runtime;
    if (file && file->runtime)
      profile_stream_notice(stream, heap_runtime_notice(file->runtime));
  }
  if (!has_allocator && !has_runtime &&
      anonymous_bytes > process->first_anonymous_bytes + NOTABLE_GROWTH_BYTES)
    profile_stream_notice(stream, "a process that grows has no malloc by that name; a static "
                                  "program needs its symbols, or a separate debug file");
  return has_runtime;
}

static void answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct heap_capture *capture = CONTAINER_OF(call, struct heap_capture, inspection);
  struct sample_source *source = capture->prober.source;
  struct heap_process *process = table_get(&capture->processes, capture->inspected_pid);
  const struct inspection *found = (const void *)answer->bytes.data;
  if (!capture->is_measuring_only)
    capture->rested_ns = clock_now_ns() + answer->cpu_ns * 100 / LIMIT_HEAP_INSPECTION_PERCENT;
  source_wake(source);
  if (result < 0 || !process || process->number != capture->inspected_number)
    return;
  if (found->is_denied)
    profile_stream_notice(source->pipeline->stream,
                          "the agent may not read the target's memory, so a free between two "
                          "windows is found only if its address is used again");
  for (size_t i = 0; i < found->count; i++)
    apply_block(capture, process, &found->blocks[i], found->time_ns);
  for (size_t i = 0; !found->is_denied && i < found->touch_count; i++) {
    const struct inspected_touch *page = &inspection_touches(found)[i];
    struct heap_touch *touch = heap_touch_at(process, page->address);
    if (touch && touch->id == page->id)
      heap_touch_update(capture, process, touch, page->bytes, page->census);
  }
  process->glibc.root = process->glibc.root ?: found->glibc.root;
  process->jemalloc.root = process->jemalloc.root ?: found->jemalloc.root;
  process->first_anonymous_bytes = process->first_anonymous_bytes ?: found->anonymous_bytes;
  HEAP_SEND(capture, USAGE, HeapUsage, process->number, heap_wire_time(capture, found->time_ns),
            found->anonymous_bytes, found->writable_bytes,
            name_hidden_heaps(capture, process, found->anonymous_bytes));
}

// New blocks come first, and each goes to the back. A small one says little until a call is missed.
static void choose_blocks(const struct heap_capture *capture, struct heap_process *process,
                          struct inspection *inspection, size_t most) {
  struct list *head = &process->all_blocks, *last = head->previous;
  uint64_t pages = 0;
  for (size_t visits = 0; !list_is_empty(head) && visits < 4 * most && inspection->count < most &&
                          pages < UINT64_C(4) * LIMIT_HEAP_INSPECTED_PAGES;
       visits++) {
    struct list *link = head->next;
    const struct heap_block *block = CONTAINER_OF(link, struct heap_block, link);
    bool is_doubted = may_have_missed_free(capture, block);
    if (block->size && (is_doubted || block->size > HEAP_SMALL_BLOCK_BYTES)) {
      inspection->blocks[inspection->count++] = (struct inspected_block){
          block->id,        block->address,
          block->size,      is_doubted ? block->allocator : HEAP_NO_ALLOCATOR,
          block->has_words, {block->words[0], block->words[1]}};
      pages += MIN(block->size / PAGE_BYTES, (uint64_t)LIMIT_HEAP_INSPECTED_PAGES);
    }
    list_remove(link);
    list_append(head, link);
    if (link == last)
      break;
  }
}

// In the same order.
static void choose_touches(struct heap_process *process, struct inspection *inspection) {
  size_t count = MIN(process->touches.count, (size_t)LIMIT_HEAP_INSPECTED_TOUCHES);
  while (inspection->touch_count < count) {
    struct heap_touch *touch = CONTAINER_OF(process->all_touches.next, struct heap_touch, link);
    inspection_touches(inspection)[inspection->touch_count++] =
        (struct inspected_touch){touch->id, touch->address, touch->bytes, touch->census};
    list_remove(&touch->link);
    list_append(&process->all_touches, &touch->link);
  }
}

// Says where to search for its root, if that is worth it.
static void locate(struct heap_capture *capture, struct heap_process *process,
                   enum heap_allocator allocator, struct allocator_map *map) {
  const struct probe_process *probed = table_get(&capture->prober.processes, process->pid);
  const struct thread *thread = tracker_find_thread(capture->prober.source->tracker, process->tid);
  if (map->root || !(process->allocators >> allocator & 1) || !probed || !thread ||
      !capture->missed_ns[HEAP_GROUP_MALLOC] || process->searches == ROOT_SEARCHES)
    return;
  process->searches++;
  TABLE_FOR_EACH (entry, &probed->files) {
    const struct probe_file *file = entry->value;
    const struct heap_file *heap = file->data;
    for (const struct region *region = address_space_next(thread->process->space, 0);
         region && heap && heap->allocator == allocator;
         region = address_space_next(thread->process->space, region->unwind.end)) {
      uint64_t bias;
      if (region->module && !region->is_anonymous &&
          (region->module == file->module || region->module->same == file->module) &&
          elf_file_bias(file->module->file.elf, region->unwind.start,
                        region->unwind.end - region->unwind.start, region->offset, &bias)) {
        map->data_start = heap->variables.start + bias;
        map->data_end = heap->variables.end + bias;
      }
    }
  }
}

static void take_turn(struct heap_capture *capture, struct heap_process *process, uint64_t now_ns) {
  uint64_t interval_ns = (now_ns - MIN(now_ns, process->born_ns)) / INTERVALS_PER_AGE;
  process->inspect_ns = now_ns + MIN(MAX(interval_ns, LEAST_INTERVAL_MS * NS_PER_MS),
                                     LIMIT_HEAP_INSPECTION_INTERVAL_MS * NS_PER_MS);
  list_remove(&process->link);
  list_append(&capture->all_processes, &process->link);
}

static void start(struct heap_capture *capture, struct heap_process *process, uint64_t now_ns) {
  capture->inspected_ns = now_ns;
  if (!capture->is_measuring_only)
    take_turn(capture, process, now_ns);
  AUTO_FREE struct inspection *inspection = calloc(1, HELPER_REQUEST_BYTES);
  if (!inspection)
    return;
  inspection->tid = process->has_lost_leader ? process->tid : process->pid;
  if (!capture->is_measuring_only) {
    choose_blocks(capture, process, inspection, LIMIT_HEAP_INSPECTED_BLOCKS);
    // Until a call is missed, the blocks say it all.
    if (capture->missed_ns[HEAP_GROUP_MALLOC])
      choose_touches(process, inspection);
    inspection->allocators = process->allocators;
    inspection->glibc = process->glibc;
    inspection->jemalloc = process->jemalloc;
    locate(capture, process, HEAP_GLIBC, &inspection->glibc);
    locate(capture, process, HEAP_JEMALLOC, &inspection->jemalloc);
  }
  const void *end = inspection_touches(inspection) + inspection->touch_count;
  capture->inspected_pid = process->pid;
  capture->inspected_number = process->number;
  helper_call_start(&capture->inspection,
                    &(struct helper_request){heap_inspect, inspection,
                                             (size_t)((const char *)end - (const char *)inspection),
                                             helper_key(HELPER_KEY_PROCESS, process->pid)},
                    answered);
}

uint64_t heap_inspections_follow(struct heap_capture *capture, uint64_t now_ns) {
  if (helper_call_is_pending(&capture->inspection) || capture->prober.is_stopping ||
      list_is_empty(&capture->all_processes))
    return 0;
  struct heap_process *next = CONTAINER_OF(capture->all_processes.next, struct heap_process, link);
  uint64_t due_ns = MAX(next->inspect_ns, capture->rested_ns);
  // Growth is taken to go on after the last measurement, so that cheap part waits for no rest.
  capture->is_measuring_only = due_ns > now_ns;
  due_ns = MIN(due_ns, capture->inspected_ns + LIMIT_HEAP_INSPECTION_INTERVAL_MS * NS_PER_MS);
  if (due_ns > now_ns)
    return due_ns;
  // A client that has stopped reading is sent nothing that can be left out.
  if (source_has_room(capture->prober.source))
    start(capture, next, now_ns);
  return helper_call_is_pending(&capture->inspection) ? 0 : now_ns + LEAST_INTERVAL_MS * NS_PER_MS;
}
