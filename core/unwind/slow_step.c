#include "unwind/slow_step.h"

#include "unwind/link.h"
#include "unwind/search.h"

enum {
  X86_TRAMPOLINE_BYTES = 9
};

// Whether the stack between the stack pointer and the frame pointer holds what looks like a return
// address, in which case the frame pointer may be a caller's.
static bool frame_may_hide_caller(struct walk *walk, bool only_indirect) {
  struct frame frame = frame_from(&walk->registers);
  if (frame.fp - frame.sp > LIMIT_UNWIND_FRAME_CHECK_BYTES)
    return true;
  for (uint64_t slot = frame.sp, word = 0; slot < frame.fp; slot += 8) {
    stack_read(&walk->stack, slot, 8, &word);
    enum return_site site = walk_return_site(walk, word);
    if (site != RETURN_SITE_NONE && !(only_indirect && site == RETURN_SITE_DIRECT_CALL))
      return true;
  }
  return false;
}

// Compiled code reaches JIT code by an indirect call. If the frame pointer leads to such a call,
// the return address of a direct one on top of the stack is left from an earlier callee.
static bool is_stale_in_jit_frame(struct walk *walk, enum return_site site, uint64_t pc) {
  struct frame frame = frame_from(&walk->registers);
  uint64_t caller;
  return site == RETURN_SITE_DIRECT_CALL && walk_rule_kind(walk, pc - 1) != COMPACT_NO_RULE &&
         frame.knows_fp && frame.fp > frame.sp &&
         stack_read(&walk->stack, frame.fp + 8, 8, &caller) &&
         walk_return_site(walk, caller) == RETURN_SITE_INDIRECT_CALL;
}

// Interrupted JIT code may be a leaf without a frame, or at either end of a function.
static bool attempt_frameless(struct walk *walk, struct attempt *attempt) {
  if (ARCH_HAS_LINK_REGISTER
          ? !link_may_hold_caller(walk)
          : walk_knows_fp(walk) && walk->registers.value[ARCH_FP] == walk->registers.value[ARCH_SP])
    return false;
  struct row row;
  row.start = row.end = 0;
  arch_frameless_row(&walk->registers, &walk->stack, &row);
  attempt_row(walk, &row, 0, attempt);
  enum return_site site =
      attempt->step == STEP_DONE ? walk_return_site(walk, attempt->registers.pc) : RETURN_SITE_NONE;
  return site != RETURN_SITE_NONE &&
         (ARCH_HAS_LINK_REGISTER || !is_stale_in_jit_frame(walk, site, attempt->registers.pc));
}

static bool step_without_frame_pointer(struct walk *walk, bool is_jit, enum unwind_end otherwise) {
  return is_jit ? search_step(walk, otherwise) : walk_stop(walk, otherwise);
}

static bool step_by_frame_pointer(struct walk *walk, bool is_jit) {
  struct frame frame = frame_from(&walk->registers);
  struct attempt attempt;
  if (is_jit && (search_small_frame(walk, &attempt) ||
                 (!walk->is_return && attempt_frameless(walk, &attempt))))
    return walk_commit(walk, &attempt);
  if (ARCH_HAS_LINK_REGISTER && link_may_hold_caller(walk))
    return walk_stop(walk, UNWIND_NO_RULE);
  if (!frame.knows_fp || frame.fp < frame.sp || frame.fp % 8)
    return step_without_frame_pointer(walk, is_jit, UNWIND_NO_RULE);
  if (walk->tracks_all) {
    struct row row = {0};
    arch_frame_pointer_row(&row);
    attempt_row(walk, &row, 0, &attempt);
  } else {
    attempt_compact(walk, walk->unwinder->frame_pointer_rule, &attempt);
  }
  attempt.has_loose_sp = ARCH_HAS_LINK_REGISTER;
  if (attempt.step != STEP_DONE) {
    bool is_near = frame.fp - walk->stack.start < walk->stack.size + LIMIT_UNWIND_FRAME_CHECK_BYTES;
    return step_without_frame_pointer(walk, is_jit, is_near ? UNWIND_STACK_CUT : UNWIND_NO_RULE);
  }
  enum return_site site = walk_return_site(walk, attempt.registers.pc);
  // JIT code keeps frames as a rule, and they are full of stale addresses. But compiled code that
  // seems to call it directly is more likely a caller further up.
  bool is_doubtful = !is_jit || (site == RETURN_SITE_DIRECT_CALL &&
                                 walk_rule_kind(walk, attempt.registers.pc - 1) != COMPACT_NO_RULE);
  if (site == RETURN_SITE_NONE || (is_doubtful && frame_may_hide_caller(walk, is_jit)))
    return step_without_frame_pointer(walk, is_jit, UNWIND_NO_RULE);
  if (is_jit && search_shows_skipped_frame(walk) && !walk_push(walk, (struct unwind_frame){0}))
    return false;
  return walk_commit(walk, &attempt);
}

// False if the frame is not the runtime's.
static bool step_by_runtime(struct walk *walk, const struct unwind_region *region, bool *goes_on) {
  static const enum unwind_end ends[] = {
      [RUNTIME_STEP_DONE] = UNWIND_NO_RULE,   [RUNTIME_STEP_CUT] = UNWIND_STACK_CUT,
      [RUNTIME_STEP_FAILED] = UNWIND_NO_RULE, [RUNTIME_STEP_AGAIN] = UNWIND_AGAIN,
      [RUNTIME_STEP_WAIT] = UNWIND_WAIT,
  };
  struct runtime_cursor cursor = {region, &walk->stack, walk->count - 1, walk->is_return,
                                  walk->registers};
  enum runtime_step step = walk->input->step_runtime(walk->input->context, &cursor);
  if (step == RUNTIME_STEP_DECLINED)
    return false;
  cursor.registers.pc = arch_code_address(cursor.registers.pc);
  bool is_outward = cursor.registers.value[ARCH_SP] >= walk->registers.value[ARCH_SP];
  *goes_on =
      step == RUNTIME_STEP_DONE && is_outward
          ? walk_commit(walk, &(struct attempt){STEP_DONE, .has_loose_sp = cursor.has_loose_sp,
                                                .registers = cursor.registers})
          : walk_stop(walk, ends[step]);
  return true;
}

static bool step_without_rule(struct walk *walk, const struct unwind_region *region) {
  bool goes_on;
  if (walk->input->step_runtime && step_by_runtime(walk, region, &goes_on))
    return goes_on;
  uint64_t pc = walk->registers.pc - region->bias;
  enum question question = walk->is_return ? QUESTION_DEDUCED_CALLER_RULE : QUESTION_DEDUCED_RULE;
  struct compact_rule rule = unwinder_rule(walk->unwinder, region->table, question, pc);
  if (rule.kind == COMPACT_MISSING)
    return walk_stop(walk, UNWIND_AGAIN);
  if (rule.kind == COMPACT_NO_RULE)
    return step_by_frame_pointer(walk, region->is_jit);
  if (link_is_lost(walk, rule))
    return link_step_without(walk, rule);
  bool is_sure = !walk_has_loose_sp(walk) || link_settle_sp(walk, rule);
  struct attempt attempt;
  attempt_rule(walk, region, question, pc, rule, &attempt);
  if (!is_sure && !link_confirms(walk, &attempt))
    return step_by_frame_pointer(walk, false);
  if (attempt.step == STEP_DONE && !attempt_is_plausible(walk, &attempt))
    return search_shows_entry(walk, &attempt, false) ? walk_stop(walk, UNWIND_WHOLE)
                                                     : step_by_frame_pointer(walk, false);
  // Nothing calls a trampoline, so the byte before it belongs to something else.
  if (walk->is_return && (attempt.step == STEP_ROOT || rule.kind == COMPACT_NEEDS_ROW) &&
      walk_return_site(walk, walk->registers.pc) >= RETURN_SITE_SIGNAL)
    walk->frames[walk->count - 1].address = pc;
  // A thread in the kernel is seen after the trampoline's last instruction.
  if (!ARCH_HAS_LINK_REGISTER && walk->count == 1 && attempt.step == STEP_DONE &&
      attempt.is_signal_frame &&
      walk_return_site(walk, walk->registers.pc - X86_TRAMPOLINE_BYTES) == RETURN_SITE_SIGNAL)
    walk->frames[0].address = pc - 1;
  return walk_commit(walk, &attempt);
}

// A blocked thread's frame pointer is unknown until a frame restores it.
static void attempt_with_deduced_fp(struct walk *walk, const struct unwind_region *region,
                                    uint64_t address, struct compact_rule rule,
                                    struct attempt *attempt) {
  uint64_t *values = walk->registers.value;
  if (!walk_deduce_fp(walk, walk->registers.pc, values[ARCH_SP], &values[ARCH_FP]))
    return;
  walk->registers.known |= register_bit(ARCH_FP);
  attempt_rule(walk, region, QUESTION_RULE, address, rule, attempt);
  if (attempt->step == STEP_DONE && !attempt_is_plausible(walk, attempt))
    attempt->step = STEP_UNKNOWN_REGISTER;
}

// OpenSSL's SHA-2 code keeps its caller's stack pointer in the red zone, which is not copied. It
// has another copy in its frame: the first word that points to a return address just above.
static void attempt_with_guessed_red_zone(struct walk *walk, const struct unwind_region *region,
                                          struct compact_rule rule, struct attempt *attempt) {
  struct stack_copy *stack = &walk->stack;
  uint64_t end = stack->start + LIMIT_UNWIND_FRAME_CHECK_BYTES, word, target;
  for (uint64_t slot = stack->start; slot < end && stack_read(stack, slot, 8, &word); slot += 8) {
    if (word <= slot || word >= end || !stack_read(stack, word, 8, &target) ||
        walk_return_site(walk, target) == RETURN_SITE_NONE)
      continue;
    stack->red_zone_guess = word;
    attempt_rule(walk, region, QUESTION_RULE, walk->frames[0].address, rule, attempt);
    stack->red_zone_guess = 0;
    if (attempt->step == STEP_DONE && attempt->registers.pc != target)
      attempt->step = STEP_OUTSIDE_COPY;
    return;
  }
}

// A stated rule has led to something that follows no call. Either the rule is wrong, as those
// written by hand can be, or nothing called this function. Its code tells which.
static bool step_in_doubt(struct walk *walk, const struct unwind_region *region,
                          const struct attempt *stated) {
  uint64_t pc = walk->registers.pc - region->bias;
  enum question question = walk->is_return ? QUESTION_DEDUCED_CALLER_RULE : QUESTION_DEDUCED_RULE;
  struct compact_rule rule = unwinder_rule(walk->unwinder, region->table, question, pc);
  if (rule.kind == COMPACT_MISSING)
    return walk_stop(walk, UNWIND_AGAIN);
  struct attempt deduced = {STEP_BAD};
  if (rule.kind != COMPACT_NO_RULE)
    attempt_rule(walk, region, question, pc, rule, &deduced);
  if (deduced.step == STEP_ROOT || attempt_is_plausible(walk, &deduced))
    return walk_commit(walk, &deduced);
  // The stated rule's slot was copied, so this is another.
  if (deduced.step == STEP_OUTSIDE_COPY && !walk_region(walk, stated->registers.pc - 1))
    return walk_stop(walk, UNWIND_STACK_CUT);
  bool is_deduced = deduced.step == STEP_DONE;
  bool is_contradicted =
      is_deduced && deduced.registers.value[ARCH_SP] != stated->registers.value[ARCH_SP];
  if (!is_contradicted && search_shows_entry(walk, stated, is_deduced))
    return walk_stop(walk, UNWIND_WHOLE);
  if (!walk_region(walk, stated->registers.pc - 1))
    return walk_stop(walk, UNWIND_NO_MAPPING);
  return is_contradicted ? walk_stop(walk, UNWIND_NO_RULE) : walk_commit(walk, stated);
}

bool step_slowly(struct walk *walk, const struct unwind_region *region, struct compact_rule rule) {
  if (rule.kind == COMPACT_MISSING)
    return walk_stop(walk, UNWIND_AGAIN);
  if (ARCH_HAS_LINK_REGISTER && link_rewind_signal_return(walk))
    return true;
  if (rule.kind == COMPACT_NO_RULE)
    return step_without_rule(walk, region);
  if (link_is_lost(walk, rule))
    return link_step_without(walk, rule);
  bool is_sure = !walk_has_loose_sp(walk) || link_settle_sp(walk, rule);
  struct unwind_frame *frame = &walk->frames[walk->count - 1];
  struct attempt attempt;
  attempt_rule(walk, region, QUESTION_RULE, frame->address, rule, &attempt);
  if (!is_sure && !link_confirms(walk, &attempt))
    return walk_stop(walk, UNWIND_NO_RULE);
  if (attempt.step == STEP_UNKNOWN_REGISTER && !walk_knows_fp(walk))
    attempt_with_deduced_fp(walk, region, frame->address, rule, &attempt);
  if (ARCH_RED_ZONE_BYTES > 0 && attempt.step == STEP_OUTSIDE_COPY && walk->count == 1 &&
      rule.kind == COMPACT_NEEDS_ROW)
    attempt_with_guessed_red_zone(walk, region, rule, &attempt);
  if (attempt.step == STEP_DONE && attempt.is_signal_frame && walk->is_return &&
      walk_return_site(walk, walk->registers.pc) == RETURN_SITE_SIGNAL)
    frame->address++;
  if (walk->is_careful && attempt.step == STEP_DONE && !attempt_is_plausible(walk, &attempt))
    return step_in_doubt(walk, region, &attempt);
  return walk_commit(walk, &attempt);
}
