#include "heap/observations.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/hash.h"
#include "profile/memory_limit.h"
#include "proto/record.h"
#include <errno.h>

// Limit: allocations that a client keeps. Past it: the freed ones are sampled again by bytes, and
// weighted to match.
#define LIMIT_HEAP_KEPT_BLOCKS (512 * 1024)
// Limit: processes, windows, measurements or touched pages in one memory capture. Past it: the
// capture ends.
#define LIMIT_HEAP_EVENTS (4 * 1024 * 1024)

// Far past any real size or time, and small enough to be added up.
#define LARGEST_NUMBER (UINT64_C(1) << 56)

void heap_observations_free(struct heap_observations *seen) {
  free(seen->blocks);
  free(seen->touches);
  table_free(&seen->touched);
  for (size_t i = 0; i < seen->process_count; i++)
    free(seen->processes[i].usages);
  free(seen->processes);
  for (size_t i = 0; i < ARRAY_SIZE(seen->windows); i++)
    free(seen->windows[i].all);
  table_free(&seen->unfreed);
  *seen = (struct heap_observations){0};
}

static bool note_time(struct heap_observations *seen, uint64_t time_ns) {
  if (time_ns < LARGEST_NUMBER)
    seen->latest_ns = MAX(seen->latest_ns, time_ns);
  return time_ns < LARGEST_NUMBER;
}

static bool survives_thinning(struct heap_observations *seen, struct heap_block *block) {
  double chance = (double)MAX(block->size, 1U) * block->multiple / seen->thinning_bytes;
  if (block->freed_ns == HEAP_NEVER || chance >= 1)
    return true;
  block->multiple /= chance;
  return (double)hash_u64(++seen->random) < chance * (double)UINT64_MAX;
}

static int thin(struct heap_observations *seen) {
  if (seen->unfreed.count > LIMIT_HEAP_KEPT_BLOCKS * 2 / 3)
    return -EPROTO;
  seen->thinning_bytes = MAX(seen->thinning_bytes, 16);
  for (;; seen->thinning_bytes *= 2) {
    size_t kept = 0;
    for (size_t i = 0; i < seen->block_count; i++)
      if (survives_thinning(seen, &seen->blocks[i]))
        seen->blocks[kept++] = seen->blocks[i];
    seen->block_count = kept;
    if (kept < LIMIT_HEAP_KEPT_BLOCKS * 3 / 4)
      break;
  }
  int result = 0;
  for (size_t i = 0; result == 0 && i < seen->block_count; i++)
    if (seen->blocks[i].freed_ns == HEAP_NEVER)
      result = table_put(&seen->unfreed, seen->blocks[i].id, (void *)(i + 1));
  return result;
}

static int add_block(struct heap_observations *seen, const struct heap_block *block) {
  int result = seen->block_count == (size_t)LIMIT_HEAP_KEPT_BLOCKS ? thin(seen) : 0;
  result = result ?: ARRAY_RESERVE(seen->blocks, seen->block_capacity, seen->block_count + 1);
  if (result == 0 && block->freed_ns == HEAP_NEVER)
    result = table_put(&seen->unfreed, block->id, (void *)(seen->block_count + 1));
  if (result == 0)
    seen->blocks[seen->block_count++] = *block;
  return result;
}

static void set_resident(struct heap_observations *seen, struct heap_block *block, uint64_t bytes) {
  seen->processes[block->process].resident_bytes[block->calls] +=
      block->multiple * ((double)bytes - (double)block->resident_bytes);
  block->resident_bytes = bytes;
}

static struct heap_block *find_unfreed(const struct heap_observations *seen, uint64_t id) {
  uintptr_t number = (uintptr_t)table_get(&seen->unfreed, id);
  return number ? &seen->blocks[number - 1] : NULL;
}

// Stacks are never folded, since blocks refer to them. Once they fill the memory, later blocks have
// none.
static int take_sample(void *context, const struct decoded_sample *sample) {
  struct heap_observations *seen = context;
  struct recording *recording = seen->recording;
  if (sample->weight >= LARGEST_NUMBER)
    return -EPROTO;
  seen->sample = (struct heap_block){.thread = sample->thread,
                                     .stack = profile_rows_fit(recording->samples.table.stack_count)
                                                  ? sample->stack
                                                  : DECODED_TRUNCATED_ROOT,
                                     .multiple = (double)sample->count,
                                     .size = sample->weight,
                                     .freed_ns = HEAP_NEVER};
  recording->sample_count++;
  return aggregate_renumber(&recording->samples, &recording->decoder, &seen->sample.thread,
                            &seen->sample.stack);
}

static int ignore_wait(UNUSED void *context, UNUSED struct profile_wait wait) {
  return 0;
}

static int read_block(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapBlock message;
  struct heap_block block = seen->sample;
  seen->sample.multiple = 0;
  if (!record_decode(payload, sonde_HeapBlock_fields, &message) || block.multiple == 0 ||
      message.process >= seen->process_count || (unsigned)message.calls > _sonde_HeapCalls_MAX ||
      find_unfreed(seen, message.id) || message.address >> 63 || !note_time(seen, message.time_ns))
    return -EPROTO;
  const struct heap_windows *windows = &seen->windows[message.calls];
  bool is_in_window = windows->count && !windows->all[windows->count - 1].end_ns;
  block.id = message.id;
  block.address = message.address;
  block.overhead_bytes = message.overhead_bytes;
  block.first_size = block.size;
  block.process = message.process;
  block.calls = message.calls;
  block.window = is_in_window ? (uint32_t)windows->count - 1 : PROFILE_NONE;
  block.born_ns = message.time_ns;
  block.probe_ns = message.probe_ns;
  if (block.size <= HEAP_SMALL_BLOCK_BYTES)
    set_resident(seen, &block, block.size + message.overhead_bytes);
  return add_block(seen, &block);
}

static int read_free(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapFree message;
  if (!record_decode(payload, sonde_HeapFree_fields, &message) || !note_time(seen, message.time_ns))
    return -EPROTO;
  struct heap_block *block = find_unfreed(seen, message.id);
  if (!block)
    return -EPROTO;
  struct heap_block freed = *block;
  freed.freed_ns = MAX(message.time_ns, block->born_ns);
  freed.evidence = message.evidence;
  if (!message.part_bytes || message.part_bytes >= block->size) {
    set_resident(seen, block, 0);
    *block = freed;
    table_remove(&seen->unfreed, message.id);
    return 0;
  }
  freed.is_part = true;
  freed.size = message.part_bytes;
  freed.resident_bytes = 0;
  block->size -= message.part_bytes;
  set_resident(seen, block, MIN(block->resident_bytes, block->size));
  return add_block(seen, &freed);
}

static int read_resident(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapResident message;
  if (!record_decode(payload, sonde_HeapResident_fields, &message))
    return -EPROTO;
  struct heap_block *block = find_unfreed(seen, message.id);
  if (!block || message.bytes >= LARGEST_NUMBER)
    return -EPROTO;
  set_resident(seen, block, message.bytes);
  return 0;
}

static int read_touch(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapTouch message;
  struct heap_block sample = seen->sample;
  seen->sample.multiple = 0;
  if (!record_decode(payload, sonde_HeapTouch_fields, &message) || sample.multiple == 0 ||
      !sample.size || message.process >= seen->process_count || message.address >> 63 ||
      table_get(&seen->touched, message.id) || seen->touch_count == (size_t)LIMIT_HEAP_EVENTS ||
      !note_time(seen, message.time_ns))
    return -EPROTO;
  if (ARRAY_RESERVE(seen->touches, seen->touch_capacity, seen->touch_count + 1) < 0 ||
      table_put(&seen->touched, message.id, (void *)(seen->touch_count + 1)) < 0)
    return -ENOMEM;
  seen->touches[seen->touch_count++] = (struct heap_touch){.thread = sample.thread,
                                                           .stack = sample.stack,
                                                           .process = message.process,
                                                           .pages = sample.multiple,
                                                           .id = message.id,
                                                           .address = message.address,
                                                           .time_ns = message.time_ns,
                                                           .bytes = sample.size};
  return 0;
}

static int read_page(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapPage message;
  if (!record_decode(payload, sonde_HeapPage_fields, &message) || message.bytes >= LARGEST_NUMBER)
    return -EPROTO;
  uintptr_t number = (uintptr_t)table_get(&seen->touched, message.id);
  if (!number)
    return -EPROTO;
  struct heap_touch *touch = &seen->touches[number - 1];
  if (!message.bytes) {
    *touch = seen->touches[--seen->touch_count];
    int result = table_put(&seen->touched, touch->id, (void *)number);
    table_remove(&seen->touched, message.id);
    return result;
  }
  touch->bytes = message.bytes;
  touch->content = message.content;
  touch->block_bytes = message.block_bytes;
  touch->is_free = message.is_free;
  touch->is_inspected = true;
  return 0;
}

static int read_process(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapProcess message;
  if (!record_decode(payload, sonde_HeapProcess_fields, &message) ||
      seen->process_count == (size_t)LIMIT_HEAP_EVENTS || !note_time(seen, message.time_ns))
    return -EPROTO;
  if (ARRAY_RESERVE(seen->processes, seen->process_capacity, seen->process_count + 1) < 0)
    return -ENOMEM;
  seen->processes[seen->process_count++] = (struct heap_process){
      .born_ns = message.time_ns, .ended_ns = HEAP_NEVER, .is_new_program = message.is_new_program};
  return 0;
}

static int read_exit(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapExit message;
  if (!record_decode(payload, sonde_HeapExit_fields, &message) ||
      message.process >= seen->process_count || !note_time(seen, message.time_ns))
    return -EPROTO;
  seen->processes[message.process].ended_ns = message.time_ns;
  seen->processes[message.process].has_execed = message.is_exec;
  return 0;
}

static int read_usage(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapUsage message;
  if (!record_decode(payload, sonde_HeapUsage_fields, &message) ||
      message.process >= seen->process_count || seen->usage_count++ == (size_t)LIMIT_HEAP_EVENTS ||
      !note_time(seen, message.time_ns))
    return -EPROTO;
  struct heap_process *process = &seen->processes[message.process];
  if (process->usage_count && message.time_ns <= process->usages[process->usage_count - 1].time_ns)
    return 0;
  if (ARRAY_RESERVE(process->usages, process->usage_capacity, process->usage_count + 1) < 0)
    return -ENOMEM;
  process->usages[process->usage_count++] =
      (struct heap_usage){message.time_ns, (double)message.anonymous_bytes,
                          process->resident_bytes[sonde_HeapCalls_HEAP_CALLS_MALLOC],
                          process->resident_bytes[sonde_HeapCalls_HEAP_CALLS_MMAP]};
  process->most_anonymous_bytes =
      MAX(process->most_anonymous_bytes, (double)message.anonymous_bytes);
  process->most_writable_bytes = MAX(process->most_writable_bytes, (double)message.writable_bytes);
  process->has_hidden_heap |= message.has_hidden_heap;
  return 0;
}

static int read_window(struct heap_observations *seen, struct cursor payload) {
  sonde_HeapWindow window;
  if (!record_decode(payload, sonde_HeapWindow_fields, &window) ||
      (unsigned)window.calls > _sonde_HeapCalls_MAX || !note_time(seen, window.start_ns) ||
      !note_time(seen, window.end_ns))
    return -EPROTO;
  struct heap_windows *windows = &seen->windows[window.calls];
  sonde_HeapWindow *last = windows->count ? &windows->all[windows->count - 1] : NULL;
  if (window.end_ns) {
    if (!last || last->end_ns || last->start_ns != window.start_ns ||
        window.end_ns < window.start_ns)
      return -EPROTO;
    *last = window;
    double pace = (double)MAX(window.active_ns, 1U) / (double)MAX(window.probe_ns, 1U);
    if (window.probe_ns > NS_PER_MS && (seen->least_pace == 0 || pace < seen->least_pace))
      seen->least_pace = pace;
    return 0;
  }
  if (windows->count == (size_t)LIMIT_HEAP_EVENTS ||
      (last && (!last->end_ns || window.start_ns < last->end_ns)))
    return -EPROTO;
  if (ARRAY_RESERVE(windows->all, windows->capacity, windows->count + 1) < 0)
    return -ENOMEM;
  windows->all[windows->count++] = window;
  return 0;
}

static int read_record(void *context, uint64_t type, struct cursor payload) {
  switch (type) {
  case sonde_HeapRecord_HEAP_RECORD_PROCESS:
    return read_process(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_EXIT:
    return read_exit(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_BLOCK:
    return read_block(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_FREE:
    return read_free(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_RESIDENT:
    return read_resident(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_USAGE:
    return read_usage(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_WINDOW:
    return read_window(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_TOUCH:
    return read_touch(context, payload);
  case sonde_HeapRecord_HEAP_RECORD_PAGE:
    return read_page(context, payload);
  default:
    return 0;
  }
}

int heap_observations_feed(struct heap_observations *seen, struct recording *recording,
                           const uint8_t *bytes, size_t size) {
  struct profile_decoder *decoder = &recording->decoder;
  seen->recording = recording;
  decoder->take = take_sample;
  decoder->take_wait = ignore_wait;
  decoder->read_other = read_record;
  decoder->context = decoder->other_context = seen;
  return profile_decoder_feed(decoder, bytes, size);
}
