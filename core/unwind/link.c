#include "unwind/link.h"

enum {
  RECORD_BYTES = 16, // the caller's frame pointer, then the return address
  TRAMPOLINE_BYTES = 8,
  // Code that is this near to a return address is taken to be in the function that made the call.
  SAME_FUNCTION_BYTES = 2 * KIB,
};

// A function that has a record holds either the address that it saved there, or the one that its
// own last call returned to.
bool link_may_hold_caller(struct walk *walk) {
  if (!walk_knows_link(walk))
    return false;
  uint64_t link = arch_code_address(walk->registers.value[ARCH_RETURN_ADDRESS]), saved;
  if (walk_return_site(walk, link) == RETURN_SITE_NONE ||
      (walk_knows_fp(walk) &&
       stack_read(&walk->stack, walk->registers.value[ARCH_FP] + 8, 8, &saved) &&
       arch_code_address(saved) == link))
    return false;
  uint64_t pc = walk->registers.pc;
  return MAX(pc, link) - MIN(pc, link) > SAME_FUNCTION_BYTES ||
         walk_region(walk, link - 1) != walk_region(walk, pc);
}

bool link_rewind_signal_return(struct walk *walk) {
  uint64_t link = walk->registers.value[ARCH_RETURN_ADDRESS];
  if (walk->count != 1 || !walk_knows_link(walk) || walk->registers.pc != link + TRAMPOLINE_BYTES ||
      walk_return_site(walk, link) != RETURN_SITE_SIGNAL)
    return false;
  walk->registers.pc = link;
  walk->count = 0;
  return true;
}

bool link_settle_sp(struct walk *walk, struct compact_rule rule) {
  struct frame frame = frame_from(&walk->registers);
  if (rule.kind != COMPACT_FROM_SP)
    return rule.kind != COMPACT_NEEDS_ROW;
  uint64_t sp = frame.fp + rule.fp_slot * UINT64_C(8) - rule.cfa_offset, saved;
  if (!frame.knows_fp || rule.fp_slot != rule.return_slot + 1 || sp < frame.sp || sp > frame.fp)
    return false;
  // A function that keeps no record may use the register for anything.
  if (stack_read(&walk->stack, frame.fp + 8, 8, &saved)
          ? saved && walk_return_site(walk, saved) == RETURN_SITE_NONE
          : sp - frame.sp > LIMIT_UNWIND_FRAME_CHECK_BYTES)
    return false;
  walk->registers.value[ARCH_SP] = sp;
  return true;
}

bool link_confirms(struct walk *walk, const struct attempt *attempt) {
  return attempt->step == STEP_ROOT || (attempt->step == STEP_DONE && !attempt->is_signal_frame &&
                                        attempt_is_plausible(walk, attempt));
}

// The function that was called directly from just before `pc`.
static bool find_callee(struct walk *walk, uint64_t pc, struct unwind_frame *callee,
                        struct compact_rule *rule) {
  uint64_t address;
  if (!walk_callee(walk, pc, &address))
    return false;
  *callee = walk_frame(walk, address);
  *rule = walk_rule(walk, QUESTION_CALLING_RULE, address);
  return true;
}

// False if the frame that the attempt leads to plainly holds no return address where it should.
static bool leads_on(struct walk *walk, const struct attempt *attempt) {
  struct frame frame = frame_from(&attempt->registers);
  struct compact_rule rule = walk_rule(walk, QUESTION_RULE, frame.pc - 1);
  return rule.kind != COMPACT_FROM_SP || frame_step(&frame, rule, &walk->stack) != STEP_DONE ||
         !frame.pc || walk_return_site(walk, frame.pc) != RETURN_SITE_NONE;
}

// Looks for a return address from a function that would have saved it exactly there, if its frame
// began at the stack pointer. No frame further out can match, and a stale one seldom does.
static bool attempt_matching_frame(struct walk *walk, struct unwind_frame *caller,
                                   struct attempt *attempt) {
  uint64_t sp = walk->registers.value[ARCH_SP], word;
  for (uint64_t offset = 0;
       offset < LIMIT_UNWIND_FRAME_CHECK_BYTES && stack_read(&walk->stack, sp + offset, 8, &word);
       offset += 8) {
    struct compact_rule rule;
    if (find_callee(walk, arch_code_address(word), caller, &rule) && rule.kind == COMPACT_FROM_SP &&
        rule.cfa_offset - rule.return_slot * UINT64_C(8) == offset) {
      attempt_compact(walk, rule, attempt);
      if (leads_on(walk, attempt))
        return true;
    }
  }
  return false;
}

// Whether `address` holds a return address, and a pointer to the next record or to none.
static bool is_record(struct walk *walk, uint64_t address) {
  uint64_t next, pc;
  if (!stack_read(&walk->stack, address, 8, &next) ||
      !stack_read(&walk->stack, address + 8, 8, &pc) ||
      walk_return_site(walk, pc) == RETURN_SITE_NONE)
    return false;
  if (!next)
    return walk_rule_kind(walk, arch_code_address(pc) - 1) == COMPACT_ROOT;
  return next >= address + RECORD_BYTES && stack_read(&walk->stack, next + 8, 8, &pc) &&
         (!pc || walk_return_site(walk, pc) != RETURN_SITE_NONE);
}

// Goes on from the nearest record. One at the very start of the frame is that of the leaf's caller.
// Before any other there may be more frames than one, so they stay unnamed.
static bool attempt_nearest_record(struct walk *walk, struct unwind_frame *caller,
                                   struct attempt *attempt) {
  uint64_t sp = walk->registers.value[ARCH_SP];
  for (uint64_t offset = 0; offset < LIMIT_UNWIND_FRAME_CHECK_BYTES; offset += 8) {
    if (!is_record(walk, sp + offset))
      continue;
    walk->registers.value[ARCH_FP] = sp + offset;
    walk->registers.known |= register_bit(ARCH_FP);
    attempt_compact(walk, walk->unwinder->frame_pointer_rule, attempt);
    attempt->has_loose_sp = true;
    struct compact_rule rule;
    if (offset || !find_callee(walk, attempt->registers.pc, caller, &rule))
      *caller = (struct unwind_frame){0};
    return true;
  }
  return false;
}

bool link_step_without(struct walk *walk, struct compact_rule rule) {
  if (walk->count == walk->capacity)
    return walk_stop(walk, UNWIND_TOO_DEEP);
  walk->registers.value[ARCH_SP] += rule.cfa_offset;
  struct unwind_frame caller = {0};
  struct attempt attempt;
  if (!attempt_matching_frame(walk, &caller, &attempt) &&
      !attempt_nearest_record(walk, &caller, &attempt))
    return walk_stop(walk, UNWIND_NO_RULE);
  walk->frames[walk->count++] = caller;
  return walk_commit(walk, &attempt);
}
