#include "profile/sample_table.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/hash.h"
#include <errno.h>

// Limit: slots of a capture's timeline. Past it: pairs are merged.
#define LIMIT_TIMELINE_SLOTS 1200U

enum {
  COARSE_SLOT_MS = 100,
  EXACT_SLOT_US = 10,
};

static void add_saturating(uint64_t *sum, uint64_t value) {
  if (__builtin_add_overflow(*sum, value, sum))
    *sum = UINT64_MAX;
}

void profile_sample_add_values(struct profile_sample *sum, const struct profile_sample *sample) {
  add_saturating(&sum->count, sample->count);
  add_saturating(&sum->time_ns, sample->time_ns);
  add_saturating(&sum->events, sample->events);
}

// Takes the samples that come before `end_ns` off the front, and returns them.
static struct timed_sample split_before(struct timed_sample *timed, uint64_t end_ns) {
  struct timed_sample front = *timed;
  struct profile_sample *rest = &timed->sample, *taken = &front.sample;
  uint64_t step_ns = timed->is_span && rest->count ? rest->time_ns / rest->count : 0;
  uint64_t count = end_ns <= timed->at_ns ? 0
                   : step_ns              ? (end_ns - timed->at_ns - 1) / step_ns + 1
                                          : UINT64_MAX;
  if (count < rest->count) {
    taken->count = count;
    taken->time_ns = count * step_ns;
    taken->events = count * (rest->events / rest->count);
  }
  rest->count -= taken->count;
  rest->time_ns -= taken->time_ns;
  rest->events -= taken->events;
  if (timed->is_span)
    add_saturating(&timed->at_ns, taken->time_ns);
  return front;
}

bool timed_sample_clip(struct timed_sample *timed, uint64_t from_ns, uint64_t to_ns) {
  if (!timed->is_span || !timed->sample.count)
    return timed->at_ns >= from_ns && timed->at_ns < to_ns;
  split_before(timed, from_ns);
  *timed = split_before(timed, to_ns);
  return timed->sample.count != 0;
}

void sample_table_clear(struct sample_table *table) {
  free(table->stacks);
  free(table->rows);
  free(table->stack_index.slots);
  free(table->row_index.slots);
  wait_table_clear(&table->waits);
  *table = (struct sample_table){.slot_ns = table->slot_ns, .is_coarse = table->is_coarse};
}

void sample_table_keep_times(struct sample_table *table, enum profile_times times) {
  table->is_coarse = times == PROFILE_TIMES_COARSE;
  table->slot_ns = table->is_coarse ? COARSE_SLOT_MS * NS_PER_MS
                   : times          ? EXACT_SLOT_US * NS_PER_US
                                    : 0;
}

// Returns 1 if it had to grow, which leaves it empty; otherwise 0 or -ENOMEM.
static int index_reserve(struct row_index *index) {
  if (LIKELY(index->used * 2 < index->slot_count))
    return 0;
  size_t slot_count = MAX(index->slot_count * 2, 64U);
  uint32_t *slots = calloc(slot_count, sizeof *slots);
  if (!slots)
    return -ENOMEM;
  free(index->slots);
  index->slots = slots;
  index->slot_count = slot_count;
  return 1;
}

static uint32_t *stack_slot(const struct sample_table *table, uint32_t caller, uint32_t location) {
  size_t mask = table->stack_index.slot_count - 1;
  for (size_t at = hash_u64(((uint64_t)caller << 32 | location) ^ hash_secret);; at++) {
    uint32_t *slot = &table->stack_index.slots[at & mask];
    if (!*slot || (table->stacks[*slot - 1].caller == caller &&
                   table->stacks[*slot - 1].location == location))
      return slot;
  }
}

// A node's first callee is found through the node, which spares most nodes the index.
int sample_table_add_stack(struct sample_table *table, uint32_t caller, uint32_t location,
                           uint32_t *stack) {
  uint32_t first = caller == PROFILE_NONE ? 0 : table->stacks[caller].first_callee, *slot = NULL;
  if (first && table->stacks[first].location == location) {
    *stack = first;
    return 0;
  }
  if (first || caller == PROFILE_NONE) {
    int grown = index_reserve(&table->stack_index);
    if (grown < 0)
      return grown;
    for (uint32_t i = 0; grown && i < table->stack_count; i++) {
      const struct stack_node *node = &table->stacks[i];
      if (node->caller == PROFILE_NONE || table->stacks[node->caller].first_callee != i)
        *stack_slot(table, node->caller, node->location) = i + 1;
    }
    slot = stack_slot(table, caller, location);
    if (*slot) {
      *stack = *slot - 1;
      return 0;
    }
  }
  if (table->stack_count == table->stack_capacity &&
      (table->stack_count >= INT32_MAX ||
       ARRAY_RESERVE(table->stacks, table->stack_capacity, table->stack_count + 1) < 0))
    return -ENOMEM;
  *stack = (uint32_t)table->stack_count++;
  table->stacks[*stack] = (struct stack_node){caller, location};
  if (slot) {
    *slot = *stack + 1;
    table->stack_index.used++;
  } else {
    table->stacks[caller].first_callee = *stack;
  }
  return 0;
}

static uint32_t *row_slot(const struct sample_table *table, const struct profile_sample *key) {
  size_t mask = table->row_index.slot_count - 1;
  uint64_t hash = hash_u64(((uint64_t)key->thread << 32 | key->stack) ^ hash_secret);
  for (size_t at = hash_u64(hash ^ (uintptr_t)key->state ^ (uint64_t)key->slot << 32);; at++) {
    uint32_t *slot = &table->row_index.slots[at & mask];
    const struct profile_sample *row = *slot ? &table->rows[*slot - 1] : NULL;
    if (!row || (row->stack == key->stack && row->thread == key->thread && row->slot == key->slot &&
                 row->state == key->state))
      return slot;
  }
}

int sample_table_add(struct sample_table *table, const struct profile_sample *sample) {
  int grown = index_reserve(&table->row_index);
  if (grown < 0)
    return grown;
  for (uint32_t i = 0; grown && i < table->row_count; i++)
    *row_slot(table, &table->rows[i]) = i + 1;
  uint32_t *slot = row_slot(table, sample);
  if (*slot) {
    profile_sample_add_values(&table->rows[*slot - 1], sample);
    return 0;
  }
  if (table->row_count >= INT32_MAX ||
      ARRAY_RESERVE(table->rows, table->row_capacity, table->row_count + 1) < 0)
    return -ENOMEM;
  table->rows[table->row_count++] = *sample;
  *slot = (uint32_t)(table->row_index.used = table->row_count);
  return 0;
}

// Rows only merge, so each moves to its own place or an earlier one.
int sample_table_merge_slots(struct sample_table *table, uint64_t factor) {
  size_t count = table->row_count;
  if (count)
    memset(table->row_index.slots, 0, table->row_index.slot_count * sizeof(uint32_t));
  table->row_count = table->row_index.used = 0;
  if (__builtin_mul_overflow(table->slot_ns, factor, &table->slot_ns))
    table->slot_ns = UINT64_MAX;
  int result = 0;
  for (size_t i = 0; result == 0 && i < count; i++) {
    struct profile_sample row = table->rows[i];
    row.slot = (uint32_t)(row.slot / factor);
    result = sample_table_add(table, &row);
  }
  return result;
}

int sample_table_add_timed(struct sample_table *table, const struct timed_sample *timed) {
  struct timed_sample rest = *timed;
  rest.sample.slot = 0;
  if (!table->slot_ns)
    return sample_table_add(table, &rest.sample);
  rest.is_span = rest.is_span && table->is_coarse && rest.sample.count > 1;
  uint64_t last_ns = rest.at_ns, factor = 1;
  if (rest.is_span)
    add_saturating(&last_ns, rest.sample.time_ns - rest.sample.time_ns / rest.sample.count);
  while (last_ns / table->slot_ns / factor >= (table->is_coarse ? LIMIT_TIMELINE_SLOTS : INT32_MAX))
    factor *= 2;
  int result = factor > 1 ? sample_table_merge_slots(table, factor) : 0;
  for (bool is_last = false; result == 0 && !is_last;) {
    uint64_t slot = rest.at_ns / table->slot_ns;
    is_last = slot >= last_ns / table->slot_ns;
    struct profile_sample part =
        is_last ? rest.sample : split_before(&rest, (slot + 1) * table->slot_ns).sample;
    part.slot = (uint32_t)slot;
    is_last |= !rest.sample.count;
    result = sample_table_add(table, &part);
  }
  return result;
}

// Rounding the running sum, and not each row, favours no row and loses nothing.
void sample_table_weigh_by_time(struct sample_table *table) {
  struct profile_sample all = {0};
  for (size_t i = 0; i < table->row_count; i++)
    profile_sample_add_values(&all, &table->rows[i]);
  if (!all.time_ns || all.time_ns == UINT64_MAX || all.count == UINT64_MAX)
    return;
  uint64_t time_ns = 0, given = 0;
  for (size_t i = 0; i < table->row_count; i++) {
    time_ns += table->rows[i].time_ns;
    uint64_t due =
        (uint64_t)(((unsigned __int128)time_ns * all.count + all.time_ns / 2) / all.time_ns);
    table->rows[i].count = due - given;
    given = due;
  }
}
