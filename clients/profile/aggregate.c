#include "profile/aggregate.h"

#include "base/array.h"
#include "profile/fold.h"
#include <errno.h>

void aggregate_clear(struct aggregate *aggregate) {
  sample_table_clear(&aggregate->table);
  interner_free(&aggregate->frames);
  interner_free(&aggregate->threads);
  free(aggregate->stack_numbers.ours);
  free(aggregate->thread_numbers.ours);
  free(aggregate->chain);
  *aggregate = (struct aggregate){aggregate->table};
}

struct aggregate aggregate_take(struct aggregate *aggregate) {
  struct aggregate taken = *aggregate;
  *aggregate = (struct aggregate){
      .table = {.slot_ns = taken.table.slot_ns, .is_coarse = taken.table.is_coarse}};
  return taken;
}

static int add_frame(struct aggregate *aggregate, const struct recorded_frame *frame,
                     uint32_t *stack) {
  uint32_t location;
  return interner_add(&aggregate->frames, frame, sizeof *frame, &location) < 0
             ? -ENOMEM
             : sample_table_add_stack(&aggregate->table, *stack, location, stack);
}

static int renumber_stack(struct aggregate *aggregate, const struct profile_decoder *decoder,
                          uint32_t *stack) {
  uint32_t *ours = aggregate->stack_numbers.ours, at = *stack;
  size_t waiting = 0;
  for (; at < DECODED_TRUNCATED_ROOT && !ours[at]; at = decoder->stacks[at].caller) {
    if (ARRAY_RESERVE(aggregate->chain, aggregate->chain_capacity, waiting + 1) < 0)
      return -ENOMEM;
    aggregate->chain[waiting++] = at;
  }
  *stack = at < DECODED_TRUNCATED_ROOT ? ours[at] - 1 : PROFILE_NONE;
  int result =
      at == DECODED_TRUNCATED_ROOT
          ? add_frame(aggregate, &(struct recorded_frame){.module = MODULE_OF_TRUNCATED}, stack)
          : 0;
  while (result == 0 && waiting--) {
    at = aggregate->chain[waiting];
    struct recorded_frame frame = decoder->stacks[at].frame;
    frame.perf_map_size = frame.module ? decoder->modules[frame.module - 1].perf_map_size : 0;
    result = add_frame(aggregate, &frame, stack);
    ours[at] = result == 0 ? *stack + 1 : 0;
  }
  return result;
}

int aggregate_mark_stack(struct aggregate *aggregate, uint64_t marker, uint32_t *stack) {
  size_t waiting = 0;
  for (; *stack != PROFILE_NONE; *stack = aggregate->table.stacks[*stack].caller) {
    if (ARRAY_RESERVE(aggregate->chain, aggregate->chain_capacity, waiting + 1) < 0)
      return -ENOMEM;
    aggregate->chain[waiting++] = aggregate->table.stacks[*stack].location;
  }
  int result = add_frame(aggregate, &(struct recorded_frame){.module = marker}, stack);
  while (result == 0 && waiting--)
    result = sample_table_add_stack(&aggregate->table, *stack, aggregate->chain[waiting], stack);
  return result;
}

static int renumber_thread(struct aggregate *aggregate, const struct profile_decoder *decoder,
                           uint32_t *thread) {
  if (*thread == PROFILE_NONE)
    return 0;
  uint32_t *ours = &aggregate->thread_numbers.ours[*thread];
  if (*ours) {
    *thread = *ours - 1;
    return 0;
  }
  if (interner_add(&aggregate->threads, &decoder->threads[*thread].identity,
                   sizeof(struct recorded_thread), thread) < 0)
    return -ENOMEM;
  *ours = *thread + 1;
  return 0;
}

static int carry_thread(struct aggregate *aggregate, const struct aggregate *old,
                        uint32_t *thread) {
  return *thread != PROFILE_NONE &&
                 interner_add(&aggregate->threads, interner_key(&old->threads, *thread),
                              sizeof(struct recorded_thread), thread) < 0
             ? -ENOMEM
             : 0;
}

// Only the frames and threads that are still in use are carried over. Stacks keep their numbers.
static int drop_unused(struct aggregate *aggregate) {
  CLEANUP(aggregate_clear) struct aggregate old = aggregate_take(aggregate);
  int result = 0;
  for (size_t i = 0; result == 0 && i < old.table.stack_count; i++) {
    uint32_t stack = old.table.stacks[i].caller;
    result = add_frame(aggregate, interner_key(&old.frames, old.table.stacks[i].location), &stack);
  }
  for (size_t i = 0; result == 0 && i < old.table.row_count; i++) {
    struct profile_sample row = old.table.rows[i];
    result =
        carry_thread(aggregate, &old, &row.thread) ?: sample_table_add(&aggregate->table, &row);
  }
  aggregate->table.waits.dropped = old.table.waits.dropped;
  for (size_t i = 0; result == 0 && i < old.table.waits.count; i++) {
    struct profile_wait wait = old.table.waits.rows[i];
    result = carry_thread(aggregate, &old, &wait.thread)
                 ?: carry_thread(aggregate, &old, &wait.waker_thread)
                 ?: wait_table_add(&aggregate->table.waits, &wait);
  }
  if (result < 0) {
    struct aggregate part = *aggregate;
    *aggregate = old;
    old = part;
  }
  return result;
}

static int fold(struct aggregate *aggregate) {
  static const struct recorded_frame frame = {.module = MODULE_OF_RARE};
  static const struct recorded_thread thread = {.comm = PROFILE_RARE_THREAD_NAME};
  struct fold_markers markers;
  aggregate->stack_numbers.count = aggregate->thread_numbers.count = 0;
  if (interner_add(&aggregate->frames, &frame, sizeof frame, &markers.location) < 0 ||
      interner_add(&aggregate->threads, &thread, sizeof thread, &markers.thread) < 0)
    return -ENOMEM;
  return sample_table_fold(&aggregate->table, markers) ?: drop_unused(aggregate);
}

static int make_room(struct aggregate *aggregate) {
  return sample_table_is_full(&aggregate->table) ? fold(aggregate) : 0;
}

int aggregate_renumber(struct aggregate *aggregate, const struct profile_decoder *decoder,
                       uint32_t *thread, uint32_t *stack) {
  if (aggregate->epoch != decoder->epoch)
    aggregate->stack_numbers.count = aggregate->thread_numbers.count = 0;
  if (aggregate->perf_map_epoch != decoder->perf_map_epoch)
    aggregate->stack_numbers.count = 0;
  aggregate->epoch = decoder->epoch;
  aggregate->perf_map_epoch = decoder->perf_map_epoch;
  return renumbering_cover(&aggregate->stack_numbers, decoder->stack_count)
             ?: renumbering_cover(&aggregate->thread_numbers, decoder->thread_count) ?: renumber_stack(aggregate, decoder, stack) ?: renumber_thread(aggregate, decoder, thread);
}

int aggregate_add_wait(struct aggregate *aggregate, const struct profile_decoder *decoder,
                       struct profile_wait wait) {
  if (!aggregate->table.slot_ns)
    return 0;
  return make_room(aggregate) ?: aggregate_renumber(aggregate, decoder, &wait.thread, &wait.stack) ?: aggregate_renumber(aggregate, decoder, &wait.waker_thread, &wait.waker_stack)
             ?: wait_table_add(&aggregate->table.waits, &wait);
}

int aggregate_add(struct aggregate *aggregate, const struct profile_decoder *decoder,
                  struct timed_sample timed) {
  return make_room(aggregate) ?: aggregate_renumber(aggregate, decoder, &timed.sample.thread, &timed.sample.stack)
             ?: sample_table_add_timed(&aggregate->table, &timed);
}

bool *aggregate_modules_in_use(const struct aggregate *aggregate,
                               const struct profile_decoder *decoder) {
  bool *used = calloc(decoder->module_count + 1, sizeof *used);
  for (uint32_t i = 0; used && i < aggregate->frames.count; i++) {
    const struct recorded_frame *frame = interner_key(&aggregate->frames, i);
    if (frame->module <= decoder->module_count)
      used[frame->module] = true;
  }
  return used;
}
