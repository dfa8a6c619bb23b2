#include "profile/fold.h"

#include "profile/memory_limit.h"
#include <errno.h>
#include <string.h>

enum {
  FEW_SLOTS = 64,    // a timeline is made no coarser than this for the sake of stacks
  MANY_SLOTS = 1024, // a finer one goes straight to this
  // For so many call paths that stay whole, one thread and one innermost frame of the others stay.
  PATHS_FOR_EACH = 8,
};

bool sample_table_is_full(const struct sample_table *table) {
  return !profile_rows_fit(MAX(table->stack_count, table->row_count));
}

// Sets all but the `count` highest weights to zero. Of equal ones the first stay, so a stack that
// stays has a caller that does.
static void keep_heaviest(float *weights, size_t size, size_t count) {
  // Floats that are not negative have the order of their bits, so the least to keep is found a
  // byte at a time.
  uint32_t least = 0, bits;
  for (int shift = 24; shift >= 0; shift -= 8) {
    size_t histogram[256] = {0};
    for (size_t i = 0; i < size; i++) {
      memcpy(&bits, &weights[i], sizeof bits);
      histogram[bits >> shift & 0xff] += (uint64_t)(bits ^ least) >> (shift + 8) == 0;
    }
    uint32_t byte = 255;
    for (; byte && histogram[byte] < count; byte--)
      count -= histogram[byte];
    least |= byte << shift;
  }
  for (size_t i = 0; i < size; i++) {
    memcpy(&bits, &weights[i], sizeof bits);
    if (bits == least && count)
      count--;
    else if (bits <= least)
      weights[i] = 0;
  }
}

// Each weight is zero for what does not stay.
struct survivors {
  float *stacks, *leaves, *threads;
  uint32_t *kept; // for each stack, the new number of the part of it that stays
};

static void survivors_free(struct survivors *survivors) {
  free(survivors->stacks);
  free(survivors->leaves);
  free(survivors->threads);
  free(survivors->kept);
}

static void weigh_stack(struct survivors *survivors, const struct sample_table *table,
                        uint32_t stack, float weight) {
  if (stack == PROFILE_NONE)
    return;
  survivors->stacks[stack] += weight;
  survivors->leaves[table->stacks[stack].location] += weight;
}

static int choose_survivors(const struct sample_table *table, size_t paths,
                            struct survivors *survivors) {
  size_t locations = 0, threads = 0;
  for (size_t i = 0; i < table->stack_count; i++)
    locations = MAX(locations, (size_t)table->stacks[i].location + 1);
  for (size_t i = 0; i < table->row_count; i++)
    threads = MAX(threads, (size_t)table->rows[i].thread + 1);
  *survivors = (struct survivors){
      calloc(table->stack_count + 1, sizeof(float)), calloc(locations + 1, sizeof(float)),
      calloc(threads + 1, sizeof(float)), calloc(table->stack_count + 1, sizeof(uint32_t))};
  if (!survivors->stacks || !survivors->leaves || !survivors->threads || !survivors->kept)
    return -ENOMEM;
  for (const struct profile_sample *row = table->rows; row && row < table->rows + table->row_count;
       row++) {
    float weight = (float)(row->events ?: row->time_ns ?: row->count);
    survivors->threads[row->thread] += weight;
    weigh_stack(survivors, table, row->stack, weight);
  }
  for (size_t i = 0; i < table->waits.count; i++) {
    const struct profile_wait *wait = &table->waits.rows[i];
    weigh_stack(survivors, table, wait->stack, (float)wait->duration_ns);
    weigh_stack(survivors, table, wait->waker_stack, (float)wait->duration_ns);
  }
  for (size_t i = table->stack_count; i-- > 0;)
    if (table->stacks[i].caller != PROFILE_NONE)
      survivors->stacks[table->stacks[i].caller] += survivors->stacks[i];
  keep_heaviest(survivors->stacks, table->stack_count, paths);
  keep_heaviest(survivors->leaves, locations, paths / PATHS_FOR_EACH);
  keep_heaviest(survivors->threads, threads, paths / PATHS_FOR_EACH);
  return 0;
}

// Turns a stack of `table` into one of `folded`.
static int fold_stack(struct sample_table *folded, const struct sample_table *table,
                      const struct survivors *survivors, uint32_t marker, uint32_t *stack) {
  uint32_t whole = *stack;
  if (whole == PROFILE_NONE)
    return 0;
  *stack = survivors->kept[whole];
  if (survivors->stacks[whole] > 0)
    return 0;
  const struct stack_node *node = &table->stacks[whole];
  bool keeps_leaf = survivors->leaves[node->location] > 0 && node->location != marker;
  bool lacks_callers = node->caller != PROFILE_NONE && survivors->stacks[node->caller] == 0;
  bool is_marked = *stack < folded->stack_count && folded->stacks[*stack].location == marker;
  int result = (lacks_callers || !keeps_leaf) && !is_marked
                   ? sample_table_add_stack(folded, *stack, marker, stack)
                   : 0;
  return result == 0 && keeps_leaf ? sample_table_add_stack(folded, *stack, node->location, stack)
                                   : result;
}

static int fold_to_paths(struct sample_table *table, size_t paths, struct fold_markers markers) {
  CLEANUP(survivors_free) struct survivors survivors = {0};
  CLEANUP(sample_table_clear)
  struct sample_table folded = {.slot_ns = table->slot_ns, .is_coarse = table->is_coarse};
  int result = choose_survivors(table, paths, &survivors);
  uint32_t *kept = survivors.kept;
  for (size_t i = 0; result == 0 && i < table->stack_count; i++) {
    const struct stack_node *node = &table->stacks[i];
    kept[i] = node->caller == PROFILE_NONE ? PROFILE_NONE : kept[node->caller];
    if (survivors.stacks[i] > 0)
      result = sample_table_add_stack(&folded, kept[i], node->location, &kept[i]);
  }
  for (size_t i = 0; result == 0 && i < table->row_count; i++) {
    struct profile_sample row = table->rows[i];
    if (survivors.threads[row.thread] == 0)
      row.thread = markers.thread;
    result = fold_stack(&folded, table, &survivors, markers.location, &row.stack)
                 ?: sample_table_add(&folded, &row);
  }
  folded.waits.dropped = table->waits.dropped;
  for (size_t i = 0; result == 0 && i < table->waits.count; i++) {
    struct profile_wait wait = table->waits.rows[i];
    result = fold_stack(&folded, table, &survivors, markers.location, &wait.stack)
                 ?: fold_stack(&folded, table, &survivors, markers.location, &wait.waker_stack)
                 ?: wait_table_add(&folded.waits, &wait);
  }
  if (result == 0) {
    struct sample_table old = *table;
    *table = folded;
    folded = old;
  }
  return result;
}

static uint32_t last_slot(const struct sample_table *table) {
  uint32_t last = 0;
  for (size_t i = 0; i < table->row_count; i++)
    last = MAX(last, table->rows[i].slot);
  return last;
}

int sample_table_fold(struct sample_table *table, struct fold_markers markers) {
  size_t goal = MAX(table->stack_count, table->row_count) / 2, paths = goal / 4 * 3;
  int result = 0;
  for (bool can_fold = true;
       result == 0 && can_fold && MAX(table->stack_count, table->row_count) > goal;) {
    uint32_t slots = table->stack_count > goal ? 0 : last_slot(table);
    if (slots >= FEW_SLOTS) {
      result = sample_table_merge_slots(table, MAX(slots / MANY_SLOTS, 2U));
    } else {
      result = fold_to_paths(table, paths, markers);
      can_fold = paths > 0;
      paths /= 2;
    }
  }
  return result;
}
