#include "stacks/stack_table.h"

#include "base/array.h"
#include "base/hash.h"
#include <errno.h>

struct stack_node {
  uint64_t address;
  uint32_t caller, module;
};

struct stack_step {
  struct stack_node node;
  uint32_t number;
};

// A slot keeps some bits of the hash above the number, so that a probe seldom touches a node that
// is not the one it wants.
enum {
  NUMBER_BITS = 18,
  NUMBER_MASK = (1 << NUMBER_BITS) - 1,
};
_Static_assert(LIMIT_CAPTURE_STACK_NODES + STACK_FIRST <= NUMBER_MASK, "numbers must fit a slot");

void stack_table_free(struct stack_table *table) {
  free(table->nodes);
  free(table->slots);
  free(table->path);
  *table = (struct stack_table){0};
}

void stack_table_clear(struct stack_table *table) {
  if (table->slots)
    memset(table->slots, 0, table->slot_count * sizeof *table->slots);
  table->count = table->path_count = 0;
}

static bool node_equals(const struct stack_node *a, const struct stack_node *b) {
  return a->address == b->address && a->caller == b->caller && a->module == b->module;
}

// Sets `*tag` to the bits that belong above the number in that slot.
static uint32_t *slot_for(const struct stack_table *table, const struct stack_node *node,
                          uint32_t *tag) {
  uint64_t hash =
      hash_u64(node->address + ((uint64_t)node->caller << 32 | node->module) * 0x9e3779b1U);
  *tag = (uint32_t)(hash >> 32) & ~(uint32_t)NUMBER_MASK;
  size_t mask = table->slot_count - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    uint32_t slot = table->slots[index];
    if (!slot || ((slot ^ *tag) <= NUMBER_MASK &&
                  node_equals(&table->nodes[(slot & NUMBER_MASK) - STACK_FIRST], node)))
      return &table->slots[index];
  }
}

static int make_room(struct stack_table *table, size_t frames) {
  size_t wanted = table->count + frames;
  if (wanted > LIMIT_CAPTURE_STACK_NODES)
    return -ENOSPC;
  if (ARRAY_RESERVE(table->nodes, table->capacity, MAX(wanted, 8 * KIB)) < 0 ||
      ARRAY_RESERVE(table->path, table->path_capacity, frames) < 0)
    return -ENOMEM;
  if (wanted * 2 <= table->slot_count)
    return 0;
  size_t slot_count = MAX(table->slot_count * 2, 16 * KIB);
  uint32_t *slots = calloc(slot_count, sizeof *slots);
  if (!slots)
    return -ENOMEM;
  free(table->slots);
  table->slots = slots;
  table->slot_count = slot_count;
  for (uint32_t i = 0, tag; i < table->count; i++) {
    uint32_t *slot = slot_for(table, &table->nodes[i], &tag);
    *slot = tag | (i + STACK_FIRST);
  }
  return 0;
}
_Static_assert(LIMIT_STACK_FRAMES * 2 <= 16 * KIB, "one doubling must make room for any stack");

int stack_table_intern(struct stack_table *table, const struct stack *stack,
                       struct stack_entry *entry) {
  if (UNLIKELY((table->count + stack->count) * 2 > table->slot_count ||
               table->count + stack->count > table->capacity ||
               stack->count > table->path_capacity)) {
    int result = make_room(table, stack->count);
    if (result < 0)
      return result;
  }
  *entry = (struct stack_entry){.number = stack->truncation ? STACK_TRUNCATED_ROOT : STACK_ROOT};
  for (size_t depth = 0; depth < stack->count; depth++) {
    const struct unwind_frame *frame = &stack->frames[stack->count - 1 - depth];
    struct stack_node node = {frame->address, entry->number, frame_module_id(frame)};
    struct stack_step *step = &table->path[depth];
    if (depth >= table->path_count || !node_equals(&step->node, &node)) {
      uint32_t tag, *slot = slot_for(table, &node, &tag);
      if (!*slot) {
        table->nodes[table->count] = node;
        *slot = tag | (uint32_t)(table->count++ + STACK_FIRST);
        if (entry->new_frames++ == 0)
          entry->new_caller = node.caller;
      }
      *step = (struct stack_step){node, *slot & NUMBER_MASK};
    }
    entry->number = step->number;
  }
  table->path_count = MAX(table->path_count, stack->count);
  return 0;
}
