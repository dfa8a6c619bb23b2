#include "unwind/attempt.h"

void attempt_row(const struct walk *walk, const struct row *row, uint64_t bias,
                 struct attempt *attempt) {
  attempt->registers = walk->registers;
  attempt->is_signal_frame = row->is_signal_frame;
  attempt->is_compact = false;
  attempt->has_loose_sp = row->has_loose_cfa;
  attempt->step = row_apply(row, &walk->stack, bias, &attempt->registers);
  // Only a function that is juggling its stack, such as vfork or longjmp, has no frame at all. Or
  // one that has moved its link to another register.
  const struct rule *link = &row->registers[ARCH_RETURN_ADDRESS];
  bool needs_frame = link->kind != RULE_REGISTER || link->is_address || !ARCH_HAS_LINK_REGISTER;
  if (attempt->step == STEP_DONE && walk->is_return && !row->is_signal_frame &&
      attempt->registers.value[ARCH_SP] < walk->registers.value[ARCH_SP] + needs_frame)
    attempt->step = STEP_OUTSIDE_COPY;
}

void attempt_compact(const struct walk *walk, struct compact_rule rule, struct attempt *attempt) {
  struct frame frame = frame_from(&walk->registers);
  attempt->is_signal_frame = false;
  attempt->is_compact = true;
  attempt->has_loose_sp = false;
  if (ARCH_HAS_LINK_REGISTER && rule.kind == COMPACT_LEAF) {
    attempt->step = walk_knows_link(walk) ? STEP_DONE : STEP_UNKNOWN_REGISTER;
    frame.pc = arch_code_address(walk->registers.value[ARCH_RETURN_ADDRESS]);
    frame_leave(&frame, rule, frame.sp + rule.cfa_offset, &walk->stack);
  } else {
    attempt->step = frame_step(&frame, rule, &walk->stack);
  }
  frame_store(frame, &attempt->registers);
}

void attempt_rule(struct walk *walk, const struct unwind_region *region, enum question question,
                  uint64_t address, struct compact_rule rule, struct attempt *attempt) {
  const struct row *row;
  if ((rule_is_simple(rule) || rule.kind == COMPACT_LEAF) && !walk->tracks_all)
    attempt_compact(walk, rule, attempt);
  else if (rule.kind == COMPACT_ROOT)
    attempt->step = STEP_ROOT;
  else if (rule.kind != COMPACT_BAD &&
           unwinder_row(walk->unwinder, region->table, question, address, &row) == LOOKUP_FOUND)
    attempt_row(walk, row, region->bias, attempt);
  else
    attempt->step = STEP_BAD;
}

bool walk_commit(struct walk *walk, const struct attempt *attempt) {
  switch (attempt->step) {
  case STEP_DONE:
    break;
  case STEP_ROOT:
    return walk_stop(walk, UNWIND_WHOLE);
  case STEP_OUTSIDE_COPY:
    return walk_stop(walk, UNWIND_STACK_CUT);
  case STEP_UNKNOWN_REGISTER:
    walk->wants_all = walk->has_dropped_values;
    return walk_stop(walk, UNWIND_NO_RULE);
  case STEP_BAD:
    return walk_stop(walk, UNWIND_BAD_RULE);
  }
  if (attempt->is_compact)
    frame_store(frame_from(&attempt->registers), &walk->registers);
  else
    walk->registers = attempt->registers;
  walk->has_dropped_values |= attempt->is_compact;
  walk->has_loose_sp = attempt->has_loose_sp;
  walk->is_return = !attempt->is_signal_frame;
  return true;
}

enum return_site walk_return_site(struct walk *walk, uint64_t pc) {
  pc = arch_code_address(pc);
  bool is_surely_data = pc < 4096 || pc > INT64_MAX || pc - walk->stack.start < walk->stack.size;
  const struct unwind_region *region = is_surely_data ? NULL : walk_region(walk, pc - 1);
  if (!region || pc % ARCH_INSTRUCTION_ALIGNMENT)
    return RETURN_SITE_NONE;
  if (!region->table)
    return RETURN_SITE_INDIRECT_CALL;
  return unwinder_number(walk->unwinder, region->table, QUESTION_RETURN_SITE, pc - region->bias);
}

bool attempt_is_plausible(struct walk *walk, const struct attempt *attempt) {
  return attempt->step == STEP_DONE &&
         (attempt->is_signal_frame ||
          walk_return_site(walk, attempt->registers.pc) != RETURN_SITE_NONE);
}

bool walk_callee(struct walk *walk, uint64_t pc, uint64_t *callee) {
  if (walk_return_site(walk, pc) != RETURN_SITE_DIRECT_CALL)
    return false;
  const struct unwind_region *region = walk_region(walk, arch_code_address(pc) - 1);
  bool is_found = table_find_callee(region->table, &walk->unwinder->reader,
                                    arch_code_address(pc) - region->bias, callee);
  walk->unwinder->is_waiting |= table_would_wait(region->table);
  *callee += region->bias;
  return is_found;
}

bool walk_deduce_fp(struct walk *walk, uint64_t pc, uint64_t sp, uint64_t *fp) {
  const struct unwind_region *region = walk_region(walk, pc - 1);
  uint32_t size = region ? unwinder_number(walk->unwinder, region->table, QUESTION_FRAME_SIZE,
                                           pc - region->bias)
                         : 0;
  *fp = sp + size - 1;
  return size;
}

struct compact_rule walk_rule(struct walk *walk, enum question question, uint64_t address) {
  const struct unwind_region *region = walk_region(walk, address);
  if (!region)
    return (struct compact_rule){.kind = COMPACT_NO_RULE};
  struct compact_rule rule =
      unwinder_rule(walk->unwinder, region->table, question, address - region->bias);
  walk->lacks_answer |= rule.kind == COMPACT_MISSING;
  return rule;
}
