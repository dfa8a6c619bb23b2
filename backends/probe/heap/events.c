#include "backends/probe/heap/events.h"

#include "backends/probe/heap/allocators.h"
#include "backends/probe/heap/blocks.h"
#include "backends/probe/heap/touches.h"
#include "backends/probe/heap/windows.h"
#include "backends/probe/prober.h"
#include "base/clock.h"
#include <errno.h>

// Limit: the wait of all calls for a file that one's stack needs. Past it: stacks are cut, and
// marked, until the file has come.
#define LIMIT_HEAP_WALK_WAIT_MS 2000U

enum {
  ALLOCATOR_FRAMES = 24, // between a mapping and the call that needed it, at the most
  LEAST_PYTHON_ARENA_BYTES = 256 * KIB,
  NOTABLE_PYTHON_ARENAS = 5, // more than its start takes
};

static const struct heap_file *file_of(const struct heap_capture *capture,
                                       const struct unwind_frame *frame) {
  const struct module *module = frame->module;
  const struct probe_file *file = module ? table_get(&capture->prober.files, module->id) : NULL;
  return file ? file->data : NULL;
}

// A stack ends at the allocator's caller, whichever probe took it.
static void end_at_caller(struct stack *stack, enum heap_place place) {
  struct unwind_frame *first = stack->frames;
  const struct module *module = stack->count ? first->module : NULL;
  if (!module || module->kind != sonde_ModuleKind_MODULE_FILE)
    return;
  if (place == HEAP_AFTER_RETURN) {
    first->address--;
  } else if (stack->count > 1) {
    stack->frames++;
    stack->count--;
  }
}

// Such as the C++ library's operator new, which calls malloc.
static void skip_wrappers(const struct heap_capture *capture, struct stack *stack) {
  for (const struct heap_file *file; stack->count > 1 && (file = file_of(capture, stack->frames)) &&
                                     heap_file_is_allocator_at(file, stack->frames->address);) {
    stack->frames++;
    stack->count--;
  }
}

// A touch is put down to the code that called the allocator, or the C library's memset or read.
static void skip_library(const struct heap_capture *capture, struct stack *stack) {
  size_t inside = 0;
  for (size_t i = 0; i < MIN(stack->count - 1, (size_t)ALLOCATOR_FRAMES); i++) {
    const struct heap_file *file = file_of(capture, &stack->frames[i]);
    if (file && ((inside == i && file->allocator && file->is_library) ||
                 heap_file_is_allocator_at(file, stack->frames[i].address)))
      inside = i + 1;
  }
  stack->frames += inside;
  stack->count -= inside;
}

// An allocator's mappings are counted by the blocks in them. But glibc reserves its arenas without
// access, so each of its writable mappings is one large block, which needs no window to be seen.
static bool is_own_mapping(const struct heap_capture *capture, struct stack *stack) {
  const struct heap_file *file = stack->count ? file_of(capture, stack->frames) : NULL;
  if (file && file->is_library && file->allocator > HEAP_GLIBC)
    return false;
  size_t inside = 0;
  for (size_t i = 0; i < MIN(stack->count, (size_t)ALLOCATOR_FRAMES); i++) {
    file = file_of(capture, &stack->frames[i]);
    if (!file || !heap_file_is_allocator_at(file, stack->frames[i].address))
      continue;
    if (file->allocator && file->allocator != HEAP_GLIBC)
      return false;
    inside = i + 1;
  }
  inside = MIN(inside, stack->count - 1);
  stack->frames += inside;
  stack->count -= inside;
  return true;
}

static void count_python_arena(struct heap_capture *capture, const struct stack *stack,
                               uint64_t size) {
  const struct heap_file *file = stack->count ? file_of(capture, stack->frames) : NULL;
  if (file && file->is_python && size >= LEAST_PYTHON_ARENA_BYTES &&
      ++capture->python_arena_count == NOTABLE_PYTHON_ARENAS)
    profile_stream_notice(
        capture->prober.source->pipeline->stream,
        "Python keeps objects of up to 512 bytes in arenas, and each arena counts for "
        "the call that needed it, which need not be one that keeps objects; with "
        "PYTHONMALLOC=malloc each object is seen");
}

// Nothing tells whether an older mapping is of a file, except that glibc's realloc moves none.
static bool is_counted_remap(const struct heap_capture *capture, const struct heap_process *process,
                             const struct heap_note *note, const struct stack *stack) {
  const struct heap_file *file = stack->count ? file_of(capture, stack->frames) : NULL;
  return heap_mapping_at(process, note->old_address) || (file && file->allocator == HEAP_GLIBC);
}

static int walk(struct heap_capture *capture, struct raw_sample *raw, struct sample *sample) {
  struct sample_source *source = capture->prober.source;
  int result = source_walk(source, raw, sample);
  if (result != -EINPROGRESS) {
    capture->waiting_since_ns = result == -EAGAIN ? capture->waiting_since_ns : 0;
    return result;
  }
  uint64_t now_ns = clock_now_ns();
  capture->waiting_since_ns = capture->waiting_since_ns ?: now_ns;
  if (now_ns - capture->waiting_since_ns < LIMIT_HEAP_WALK_WAIT_MS * NS_PER_MS) {
    helper_waiter_start(&capture->waiter, source->job);
    return result;
  }
  sample->stack.truncation = TRUNCATION_TIMED_OUT;
  return 0;
}

static void free_address(struct heap_capture *capture, struct heap_process *process,
                         uint64_t address, uint64_t born_before_ns, uint64_t time_ns) {
  struct heap_block *block = table_get(&process->blocks, address);
  if (block && block->born_ns <= born_before_ns)
    heap_block_free(capture, process, block, time_ns, sonde_HeapEvidence_HEAP_EVIDENCE_CALL);
}

// Whatever was known at the addresses of a call has been freed, whether or not that was seen.
static void free_what_it_replaces(struct heap_capture *capture, struct heap_process *process,
                                  const struct heap_note *note, uint64_t size, uint64_t time_ns) {
  bool is_of_allocator = note->event <= HEAP_FREED;
  if (is_of_allocator && note->old_address)
    free_address(capture, process, note->old_address,
                 note->entered_ns + (uint64_t)capture->clock_offset_ns, time_ns);
  if (is_of_allocator)
    free_address(capture, process, note->address, UINT64_MAX, time_ns);
  if (note->event == HEAP_REMAPPED)
    heap_range_free(capture, process, note->old_address, note->old_size, time_ns);
  if (!is_of_allocator || note->event == HEAP_ALLOCATED_MAPPING)
    heap_range_free(capture, process, note->address, size, time_ns);
  struct heap_block *arena =
      note->event == HEAP_ALLOCATED ? heap_mapping_at(process, note->address) : NULL;
  if (arena)
    heap_block_free(capture, process, arena, time_ns,
                    arena->born_ns < capture->missed_ns[HEAP_GROUP_MMAP]
                        ? sonde_HeapEvidence_HEAP_EVIDENCE_CALL
                        : sonde_HeapEvidence_HEAP_EVIDENCE_NOT_A_BLOCK);
}

// A target's functions can return anything. The end must not wrap when it is rounded up to a page.
static bool can_exist(uint64_t address, uint64_t size) {
  return size < UINT64_C(1) << 56 && address + size + MIB > address;
}

// A return probe's address stands for the caller's, and ends the walk. That call is seen anyway.
static bool is_in_probed_call(const struct heap_capture *capture, const struct stack *stack) {
  return stack->truncation && capture->windows[HEAP_GROUP_MALLOC].is_open && stack->count &&
         file_of(capture, stack->frames);
}

static int record_fault(struct heap_capture *capture, const struct probe_note *note,
                        struct raw_sample *raw) {
  struct sample_source *source = capture->prober.source;
  uint64_t address = note->words[0], time_ns = raw->header.time_ns;
  uint64_t pages = note->weight * heap_touch_multiple(capture, time_ns);
  // A program's start is seen whole, and has no blocks to learn from.
  const struct heap_process *known = table_get(&capture->processes, raw->header.pid);
  bool is_starting = !capture->missed_ns[HEAP_GROUP_MALLOC] && !(known && known->allocators);
  bool is_sampled = pages && !is_starting && source_admit(source);
  struct sample sample;
  raw->header.running.weight = (uint64_t)getpagesize();
  int result = is_sampled ? walk(capture, raw, &sample) : 0;
  if (result == -EAGAIN || result == -EINPROGRESS)
    return result;
  if (note->weight)
    prober_charge_stack(&capture->prober, HEAP_GROUP_FAULTS, raw);
  struct heap_process *process = heap_process_get(capture, raw->header.pid, time_ns);
  struct heap_touch *earlier = process ? heap_touch_at(process, address) : NULL;
  if (earlier)
    heap_touch_update(capture, process, earlier, 0, (struct page_census){0});
  if (!process || result < 0) {
    source_lose(source, "no_memory", is_sampled);
  } else if (is_sampled && !is_in_probed_call(capture, &sample.stack)) {
    if (sample.stack.count)
      skip_library(capture, &sample.stack);
    heap_touch_add(capture, process, &sample, address, pages);
  }
  return 0;
}

int heap_event_record(struct prober *prober, const struct probe_note *probed,
                      struct raw_sample *raw) {
  struct heap_capture *capture = heap_capture_of(prober);
  heap_windows_advance(capture, raw->header.time_ns);
  if (probed->flags & PROBE_IS_FAULT)
    return record_fault(capture, probed, raw);
  struct heap_note note;
  _Static_assert(sizeof note == sizeof probed->words, "a note fills the words");
  memcpy(&note, probed->words, sizeof note);
  const struct sample_header *header = &raw->header;
  uint64_t size = probed->weight;
  bool is_mapping = note.event != HEAP_ALLOCATED;
  bool is_sampled = note.multiple && (size || !is_mapping) && can_exist(note.address, size) &&
                    capture->windows[is_mapping ? HEAP_GROUP_MMAP : HEAP_GROUP_MALLOC].is_open &&
                    source_admit(prober->source);
  struct sample sample;
  int result = is_sampled ? walk(capture, raw, &sample) : 0;
  if (result == -EAGAIN || result == -EINPROGRESS)
    return result;

  enum heap_group group = note.event <= HEAP_FREED ? HEAP_GROUP_MALLOC : HEAP_GROUP_MMAP;
  heap_window_count(&capture->windows[group], header, &note,
                    note.cost_ns + (note.multiple ? prober_charge_stack(prober, group, raw) : 0));
  struct heap_process *process = heap_process_get(capture, header->pid, header->time_ns);
  if (!process || result < 0) {
    source_lose(prober->source, "no_memory", is_sampled);
    is_sampled = false;
  }
  if (!process)
    return 0;
  process->tid = header->tid;
  if (is_sampled)
    end_at_caller(&sample.stack, note.place);
  if (is_sampled && note.event == HEAP_REMAPPED)
    is_sampled = is_counted_remap(capture, process, &note, &sample.stack);
  if (is_sampled && group == HEAP_GROUP_MMAP)
    is_sampled = is_own_mapping(capture, &sample.stack);
  else if (is_sampled)
    skip_wrappers(capture, &sample.stack);
  if (is_sampled && note.event == HEAP_MAPPED)
    count_python_arena(capture, &sample.stack, size);
  free_what_it_replaces(capture, process, &note, size, header->time_ns);
  if (is_sampled)
    heap_block_add(capture, process, &sample, &note, is_mapping);
  return 0;
}
