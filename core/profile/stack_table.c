#include "profile/stack_table.h"

#include "base/array.h"
#include "base/hash.h"
#include <errno.h>

// Limit: distinct frames remembered. Past it: the stream starts over, and sends frames again.
#define LIMIT_CAPTURE_STACK_NODES (96 * KIB)

// Free while its number is 0.
struct __attribute__((packed, aligned(4))) stack_slot {
  uint64_t hash;
  uint32_t number;
};

enum {
  FIRST_SLOTS = 16 * KIB,
  // The slots of this many innermost nodes are fetched at once, as those are the ones that vary.
  PREFETCHED_NODES = 4,
};
_Static_assert(LIMIT_STACK_FRAMES <= LIMIT_CAPTURE_STACK_NODES,
               "an empty table must hold any stack");

void stack_table_free(struct stack_table *table) {
  free(table->slots);
  free(table->path);
  *table = (struct stack_table){0};
}

void stack_table_clear(struct stack_table *table) {
  if (table->slots)
    memset(table->slots, 0, table->slot_count * sizeof *table->slots);
  table->count = 0;
}

static struct stack_slot *slot_for(const struct stack_table *table, uint64_t hash) {
  size_t mask = table->slot_count - 1, index = hash & mask;
  while (table->slots[index].number && table->slots[index].hash != hash)
    index = (index + 1) & mask;
  return &table->slots[index];
}

static int make_room(struct stack_table *table, size_t frames) {
  if (table->count + frames > LIMIT_CAPTURE_STACK_NODES)
    return -ENOSPC;
  if (frames > table->path_capacity && ARRAY_RESERVE(table->path, table->path_capacity, frames) < 0)
    return -ENOMEM;
  if (table->slots && table->count + frames <= table->slot_count / 4 * 3)
    return 0;
  struct stack_table grown = *table;
  grown.slot_count = MAX(table->slot_count * 2, (size_t)FIRST_SLOTS);
  while (table->count + frames > grown.slot_count / 4 * 3)
    grown.slot_count *= 2;
  grown.slots = calloc(grown.slot_count, sizeof *grown.slots);
  if (!grown.slots)
    return -ENOMEM;
  for (size_t i = 0; table->slots && i < table->slot_count; i++)
    if (table->slots[i].number)
      *slot_for(&grown, table->slots[i].hash) = table->slots[i];
  free(table->slots);
  *table = grown;
  return 0;
}

int stack_table_intern(struct stack_table *table, const struct stack *stack,
                       struct stack_entry *entry) {
  int result = make_room(table, stack->count);
  if (UNLIKELY(result < 0))
    return result;
  uint32_t root = stack->truncation ? STACK_TRUNCATED_ROOT : STACK_ROOT;
  uint64_t hash = hash_u64((root + 1) ^ hash_secret);
  for (size_t i = stack->count; i-- > 0;) {
    const struct unwind_frame *frame = &stack->frames[i];
    hash = hash_u64(hash + frame->address + frame_module_id(frame) * UINT64_C(0x9e3779b97f4a7c15));
    table->path[i] = hash;
    if (i < PREFETCHED_NODES)
      __builtin_prefetch(&table->slots[hash & (table->slot_count - 1)]);
  }

  size_t unknown = 0;
  uint32_t known = 0;
  while (unknown < stack->count && !(known = slot_for(table, table->path[unknown])->number))
    unknown++;
  known = known ? known : root;
  *entry = (struct stack_entry){.number = known, .new_frames = unknown, .new_caller = known};
  while (unknown--) {
    entry->number = (uint32_t)table->count++ + STACK_FIRST;
    *slot_for(table, table->path[unknown]) =
        (struct stack_slot){table->path[unknown], entry->number};
  }
  return 0;
}
