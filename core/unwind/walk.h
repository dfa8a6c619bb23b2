// A walk in progress, and the step by a compact rule, which is nearly all that it does.
#pragma once

#include "unwind/code.h"
#include "unwind/unwinder.h"

struct walk {
  struct unwinder *unwinder;
  const struct unwind_input *input;
  struct stack_copy stack;
  struct unwind_registers registers;
  bool is_return;          // the pc is a return address
  bool tracks_all;         // compact rules are not used
  bool has_dropped_values; // a compact rule was used, so other registers are unknown
  bool wants_all;          // and one of them was needed
  bool is_careful;         // each return address is checked, even if a rule gave it
  bool lacks_answer;       // a guess was judged before the rules that bear on it were found
  bool has_loose_sp;       // the true stack pointer may be higher; see walk_has_loose_sp
  enum unwind_end end;
  struct unwind_frame *frames;
  size_t count, capacity;
  const struct unwind_region *recent[4]; // stacks go back and forth between a few modules
  size_t recent_count;
};

static inline bool region_holds(const struct unwind_region *region, uint64_t address) {
  return address - region->start < region->end - region->start;
}

static inline const struct unwind_region *walk_region(struct walk *walk, uint64_t address) {
  for (size_t i = 0; i < MIN(walk->recent_count, ARRAY_SIZE(walk->recent)); i++)
    if (region_holds(walk->recent[i], address))
      return walk->recent[i];
  const struct unwind_region *region = walk->input->find_region(walk->input->context, address);
  if (region)
    walk->recent[walk->recent_count++ % ARRAY_SIZE(walk->recent)] = region;
  return region;
}

// Every step returns whether the walk goes on. This ends it.
static inline bool walk_stop(struct walk *walk, enum unwind_end end) {
  walk->end = end;
  return false;
}

// For code whose stack address is not known.
static inline struct unwind_frame walk_frame(struct walk *walk, uint64_t address) {
  const struct unwind_region *region = walk_region(walk, address);
  return region ? (struct unwind_frame){region->module, address - region->bias}
                : (struct unwind_frame){0};
}

static inline bool walk_push(struct walk *walk, struct unwind_frame frame) {
  if (walk->count == walk->capacity)
    return walk_stop(walk, UNWIND_TOO_DEEP);
  walk->frames[walk->count++] = frame;
  return true;
}

static inline bool walk_knows_fp(const struct walk *walk) {
  return walk->registers.known & register_bit(ARCH_FP);
}

// Where calls push nothing, a frame record may be anywhere in its frame, so a step by frame pointer
// does not tell where the caller's frame begins.
static inline bool walk_has_loose_sp(const struct walk *walk) {
  return ARCH_HAS_LINK_REGISTER && walk->has_loose_sp;
}

static inline bool walk_knows_link(const struct walk *walk) {
  return ARCH_HAS_LINK_REGISTER && (walk->registers.known & register_bit(ARCH_RETURN_ADDRESS));
}

static inline bool rule_is_simple(struct compact_rule rule) {
  return rule.kind == COMPACT_FROM_SP || rule.kind == COMPACT_FROM_FP;
}

struct frame {
  uint64_t pc, sp, fp;
  bool knows_fp;
};

static inline struct frame frame_from(const struct unwind_registers *registers) {
  return (struct frame){registers->pc, registers->value[ARCH_SP], registers->value[ARCH_FP],
                        registers->known & register_bit(ARCH_FP)};
}

static inline void frame_store(struct frame frame, struct unwind_registers *registers) {
  registers->pc = frame.pc;
  registers->value[ARCH_SP] = frame.sp;
  registers->value[ARCH_FP] = frame.fp;
  registers->known = register_bit(ARCH_SP) | (frame.knows_fp ? register_bit(ARCH_FP) : 0);
}

static inline void frame_leave(struct frame *frame, struct compact_rule rule, uint64_t cfa,
                               const struct stack_copy *stack) {
  // A slot below the stack pointer has been popped already.
  uint64_t slot = cfa - rule.fp_slot * UINT64_C(8);
  if (rule.fp_slot && slot >= frame->sp)
    frame->knows_fp = stack_read(stack, slot, 8, &frame->fp);
  frame->sp = cfa;
}

// As row_apply, for a simple rule.
static inline enum step frame_step(struct frame *frame, struct compact_rule rule,
                                   const struct stack_copy *stack) {
  bool is_from_fp = rule.kind == COMPACT_FROM_FP;
  if (UNLIKELY(is_from_fp && !frame->knows_fp))
    return STEP_UNKNOWN_REGISTER;
  uint64_t cfa = (is_from_fp ? frame->fp : frame->sp) + rule.cfa_offset;
  if (UNLIKELY(cfa <= frame->sp ||
               !stack_read(stack, cfa - rule.return_slot * UINT64_C(8), 8, &frame->pc)))
    return STEP_OUTSIDE_COPY;
  frame->pc = arch_code_address(frame->pc);
  frame_leave(frame, rule, cfa, stack);
  return STEP_DONE;
}
