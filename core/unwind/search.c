#include "unwind/search.h"

// Limit: a frame of JIT code that keeps no frame pointer. Past it: the stack is marked
// `[truncated]`.
#define LIMIT_UNWIND_JIT_FRAME_BYTES (16 * KIB)

enum {
  CHECKED_CALLERS = 3,
  SMALLEST_PAGE_BYTES = 4 * KIB,
};

// A library ends a stack with zero, with a value that no address has, or with code that exits. A
// wrong rule can find any of those, but the real callers are then further up.
bool search_shows_entry(struct walk *walk, const struct attempt *attempt, bool is_confirmed) {
  uint64_t pc = attempt->registers.pc, sp = attempt->registers.value[ARCH_SP], word;
  if (pc && !(is_confirmed && (pc < SMALLEST_PAGE_BYTES || pc >> 56 || walk_region(walk, pc))))
    return false;
  for (uint64_t offset = 0;
       offset < LIMIT_UNWIND_FRAME_CHECK_BYTES && stack_read(&walk->stack, sp + offset, 8, &word);
       offset += 8)
    if (walk_return_site(walk, word) != RETURN_SITE_NONE)
      return false;
  return true;
}

bool search_shows_skipped_frame(struct walk *walk) {
  struct frame frame = frame_from(&walk->registers);
  uint64_t size = MIN(frame.fp - frame.sp, LIMIT_UNWIND_FRAME_CHECK_BYTES), word;
  for (uint64_t offset = frame.sp % 16; offset + 16 <= size; offset += 16)
    if (stack_read(&walk->stack, frame.sp + offset, 8, &word) && word == frame.fp &&
        stack_read(&walk->stack, frame.sp + offset + 8, 8, &word) &&
        walk_return_site(walk, word) != RETURN_SITE_NONE)
      return true;
  return false;
}

// STEP_DONE if the frames from `frame` on hold return addresses where their rules say.
static enum step check_callers(struct walk *walk, struct frame frame) {
  for (size_t done = 0; done < CHECKED_CALLERS; done++) {
    struct compact_rule rule = walk_rule(walk, QUESTION_RULE, frame.pc - 1);
    if (!rule_is_simple(rule))
      return done && rule.kind != COMPACT_BAD ? STEP_DONE : STEP_BAD;
    if (rule.kind == COMPACT_FROM_FP && !frame.knows_fp)
      frame.knows_fp = walk_deduce_fp(walk, frame.pc, frame.sp, &frame.fp);
    enum step step = frame_step(&frame, rule, &walk->stack);
    if (step != STEP_DONE)
      return step;
    if (walk_return_site(walk, frame.pc) == RETURN_SITE_NONE)
      return STEP_BAD;
  }
  return STEP_DONE;
}

// Calls are made with the stack aligned.
static enum step attempt_slot(struct walk *walk, struct frame caller, struct attempt *attempt) {
  attempt->step = caller.sp % 16 ? STEP_BAD : check_callers(walk, caller);
  attempt->is_signal_frame = attempt->has_loose_sp = false;
  attempt->is_compact = true;
  frame_store(caller, &attempt->registers);
  return attempt->step;
}

bool search_small_frame(struct walk *walk, struct attempt *attempt) {
  struct frame caller = frame_from(&walk->registers);
  if (ARCH_HAS_LINK_REGISTER || (caller.knows_fp && caller.fp == caller.sp))
    return false;
  caller.sp += 16;
  return stack_read(&walk->stack, caller.sp - 8, 8, &caller.pc) &&
         walk_return_site(walk, caller.pc) == RETURN_SITE_INDIRECT_CALL &&
         attempt_slot(walk, caller, attempt) == STEP_DONE;
}

bool search_step(struct walk *walk, enum unwind_end otherwise) {
  uint64_t sp = walk->registers.value[ARCH_SP];
  bool may_skip_caller = false;
  for (uint64_t offset = 0; !ARCH_HAS_LINK_REGISTER && offset < LIMIT_UNWIND_JIT_FRAME_BYTES;
       offset += 8) {
    struct frame caller = {.sp = sp + offset + 8};
    struct attempt attempt;
    if (!stack_read(&walk->stack, sp + offset, 8, &caller.pc))
      offset += -caller.sp % SMALLEST_PAGE_BYTES;
    if (walk_return_site(walk, caller.pc) != RETURN_SITE_INDIRECT_CALL)
      continue;
    if (attempt_slot(walk, caller, &attempt) == STEP_DONE)
      return (!may_skip_caller || walk_push(walk, (struct unwind_frame){0})) &&
             walk_commit(walk, &attempt);
    otherwise = attempt.step == STEP_OUTSIDE_COPY ? UNWIND_STACK_CUT : otherwise;
    may_skip_caller = true;
  }
  return walk_stop(walk, otherwise);
}
