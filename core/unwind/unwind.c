// The walk. It tracks only pc, sp and fp, and trusts stated rules. It starts again in the rare
// cases that a rule turns out to need another register, or has led to something that follows no
// call.
#include "unwind/unwind.h"

#include "unwind/records.h"
#include "unwind/slow_step.h"

// Steps through frames with simple rules while they stay in `region`, the first of them being
// known to. Returns whether the walk goes on.
static bool walk_through_region(struct walk *walk, const struct unwind_region *region) {
  const struct unwind_region local = *region;
  struct frame frame = frame_from(&walk->registers);
  stack_focus(&walk->stack, frame.sp);
  const struct stack_copy stack = walk->stack;
  uint64_t address = frame.pc - walk->is_return;
  struct unwinder *unwinder = walk->unwinder;
  size_t count = walk->count, slot_count = unwinder->last_slot_count, steps = 0;
  struct compact_rule rule;
  bool is_stuck;
  do {
    walk->frames[count++] = (struct unwind_frame){local.module, address - local.bias, frame.sp,
                                                  frame.knows_fp ? frame.fp : 0};
    rule = unwinder_rule(unwinder, local.table, QUESTION_RULE, address - local.bias);
    is_stuck = !rule_is_simple(rule) || walk->tracks_all || walk->is_careful ||
               walk_has_loose_sp(walk) || frame_step(&frame, rule, &stack) != STEP_DONE;
    if (UNLIKELY(is_stuck))
      break;
    steps++;
    if (slot_count < ARRAY_SIZE(unwinder->last_slots))
      unwinder->last_slots[slot_count++] =
          frame.sp - (ARCH_HAS_LINK_REGISTER ? rule.return_slot * UINT64_C(8) : 8);
    address = frame.pc - 1;
  } while (region_holds(&local, address) && count < walk->capacity &&
           (frame.sp - stack.start < stack.size || !stack.other_count));
  walk->count = count;
  unwinder->last_slot_count = slot_count;
  if (steps) {
    frame_store(frame, &walk->registers);
    walk->is_return = walk->has_dropped_values = true;
  }
  bool goes_on = !is_stuck || step_slowly(walk, region, rule);
  if (UNLIKELY(unwinder->is_waiting))
    walk->count = count;
  return goes_on && !unwinder->is_waiting;
}

static void walk_by_rules(struct walk *walk) {
  walk->end = UNWIND_TOO_DEEP;
  while (walk->count < walk->capacity) {
    const struct unwind_region *region = walk_region(walk, walk->registers.pc - walk->is_return);
    if (!region) {
      if (walk->count == 0)
        walk_push(walk, (struct unwind_frame){NULL, walk->registers.pc, walk->stack.first.start});
      walk->end = UNWIND_NO_MAPPING;
      return;
    }
    if (!walk_through_region(walk, region))
      return;
  }
}

// Returns whether the walk must start again, as it has now been set up to.
static bool walk_run(struct walk *walk) {
  const struct unwind_registers *first = &walk->input->registers;
  walk->registers.pc = first->pc;
  walk->registers.known = first->known;
  memcpy(walk->registers.value, first->value, ARCH_REGISTER_COUNT * sizeof *first->value);
  walk->is_return = walk->has_dropped_values = walk->wants_all = walk->has_loose_sp = false;
  walk->count = 0;
  for (bool goes_on = true; goes_on;) {
    walk_by_rules(walk);
    if (LIKELY(walk->end == UNWIND_WHOLE) || walk->end == UNWIND_TOO_DEEP ||
        walk->end == UNWIND_AGAIN || walk->unwinder->is_waiting)
      return false;
    if (walk->wants_all && !walk->tracks_all)
      return walk->tracks_all = true;
    if (!walk->is_careful && walk->is_return &&
        walk_return_site(walk, walk->registers.pc) == RETURN_SITE_NONE)
      return walk->is_careful = !walk->unwinder->is_waiting;
    size_t count = walk->count;
    goes_on = records_follow(walk) && !walk->unwinder->is_waiting;
    walk->count = walk->unwinder->is_waiting ? count : walk->count;
  }
  return false;
}

// The exit call that ends glibc's clone is its last instruction, so a thread in that call is seen
// under the rules of what comes next. Those lead nowhere, and then the code itself is asked.
static bool walk_began_at_root(struct walk *walk) {
  struct compact_rule rule = walk_rule(walk, QUESTION_DEDUCED_RULE, walk->input->registers.pc);
  return rule.kind == COMPACT_ROOT;
}

// The copy is cold, and each read of it waits for the one before. Outer frames seldom change from
// one sample to the next, so those reads can all be started at once.
static void prefetch_stack(struct unwinder *unwinder, const struct stack_copy *stack) {
  for (size_t offset = 0; offset < MIN(stack->size, 256); offset += 64)
    __builtin_prefetch(stack->bytes + offset);
  for (size_t i = 0; i < unwinder->last_slot_count; i++)
    if (unwinder->last_slots[i] - stack->start < stack->size)
      __builtin_prefetch(stack->bytes + (unwinder->last_slots[i] - stack->start));
  unwinder->last_slot_count = 0;
}

enum unwind_end unwinder_walk(struct unwinder *unwinder, const struct unwind_input *input,
                              struct unwind_frame *frames, size_t capacity, size_t *count) {
  struct walk walk; // not zeroed: most of it is registers, which are copied next
  walk.unwinder = unwinder;
  walk.input = input;
  struct unwind_piece top = {input->registers.value[ARCH_SP], input->stack, input->stack_size};
  walk.stack = (struct stack_copy){top.bytes, top.start,     top.size,          0,
                                   top,       input->pieces, input->piece_count};
  prefetch_stack(unwinder, &walk.stack);
  walk.tracks_all = walk.is_careful = walk.lacks_answer = false;
  walk.frames = frames;
  walk.capacity = capacity;
  walk.recent_count = 0;
  unwinder->reader.work = 0;
  unwinder->has_learned = unwinder->is_waiting = false;
  while (walk_run(&walk))
    continue;
  if (walk.count == 1 && (walk.end == UNWIND_STACK_CUT || walk.end == UNWIND_NO_MAPPING) &&
      walk_began_at_root(&walk))
    walk.end = UNWIND_WHOLE;
  *count = walk.count;
  return unwinder->is_waiting ? UNWIND_WAIT : walk.lacks_answer ? UNWIND_AGAIN : walk.end;
}
