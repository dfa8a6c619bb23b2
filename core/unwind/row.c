#include "unwind/row.h"

#include "unwind/expression.h"

// What a rule gives before any load from memory. `cfa` is NULL for the CFA's own rule.
static enum step rule_compute(const struct row *row, const struct rule *rule,
                              const struct expression_frame *frame, const uint64_t *cfa,
                              uint64_t *value) {
  switch (rule->kind) {
  case RULE_CFA:
    if (!cfa)
      return STEP_BAD;
    *value = *cfa + (uint64_t)rule->offset;
    return STEP_DONE;
  case RULE_REGISTER:
    return expression_register(frame, rule->base, rule->offset, value);
  case RULE_EXPRESSION:
    return expression_run(cursor_make(row->expressions + rule->offset, rule->size), frame, cfa,
                          value);
  default:
    return STEP_BAD;
  }
}

// A caller that relies on some other register knows that the leaf which it calls spares it.
static bool is_kept(const struct row *row, unsigned number) {
  return (arch_preserved_registers & register_bit(number)) ||
         (ARCH_HAS_LINK_REGISTER && row->registers[row->return_register].kind == RULE_UNSET);
}

static enum step register_recover(const struct row *row, unsigned number,
                                  const struct expression_frame *frame, uint64_t cfa,
                                  uint64_t *value) {
  const struct rule *rule = &row->registers[number];
  if (rule->kind == RULE_UNSET && number == ARCH_SP) {
    *value = cfa;
    return STEP_DONE;
  }
  if (rule->kind == RULE_UNDEFINED || (rule->kind == RULE_UNSET && !is_kept(row, number)))
    return STEP_UNKNOWN_REGISTER;
  if (rule->kind == RULE_UNSET || rule->kind == RULE_SAME)
    return expression_register(frame, number, 0, value);
  enum step step = rule_compute(row, rule, frame, &cfa, value);
  if (step != STEP_DONE || !rule->is_address)
    return step;
  // Compilers leave a rule in force after an epilogue has popped the register. Its slot is then
  // below the stack pointer or, if the register itself pointed to it, anywhere outside the frame.
  bool is_below = *value < frame->registers->value[ARCH_SP];
  bool is_popped = rule->kind == RULE_CFA ? is_below && !(row->in_red_zone & register_bit(number))
                                          : rule->kind == RULE_REGISTER && rule->base == number &&
                                                rule->offset == 0 && (is_below || *value >= cfa);
  if (is_popped && (arch_preserved_registers & register_bit(number)) && !row->is_signal_frame)
    return expression_register(frame, number, 0, value);
  return stack_read(frame->stack, *value, 8, value) ? STEP_DONE : STEP_OUTSIDE_COPY;
}

enum step row_apply(const struct row *row, const struct stack_copy *stack, uint64_t bias,
                    struct unwind_registers *registers) {
  if (row->registers[row->return_register].kind == RULE_UNDEFINED)
    return STEP_ROOT;
  if (row->is_clone_return && (registers->known & register_bit(ARCH_RESULT)) &&
      registers->value[ARCH_RESULT] == 0)
    return STEP_ROOT;
  if (row->has_left_stack)
    return STEP_OUTSIDE_COPY;
  struct expression_frame frame = {.registers = registers, .stack = stack, .bias = bias};
  uint64_t cfa = 0, pc = 0, known = 0, values[ARCH_REGISTER_COUNT] = {0};
  enum step step = rule_compute(row, &row->cfa, &frame, NULL, &cfa);
  if (step != STEP_DONE)
    return step;
  if (row->cfa.is_address && !stack_read(stack, cfa, 8, &cfa))
    return STEP_OUTSIDE_COPY;
  cfa += (uint64_t)row->cfa_addend;
  for (unsigned number = 0; number < ARCH_REGISTER_COUNT; number++) {
    step = register_recover(row, number, &frame, cfa, &values[number]);
    if (step == STEP_DONE)
      known |= register_bit(number);
    else if (number == ARCH_SP || number == row->return_register)
      return step;
    if (number == row->return_register)
      pc = values[number];
  }
  // The caller's own call overwrote its link register.
  if (ARCH_HAS_LINK_REGISTER && !row->is_signal_frame)
    known &= ~register_bit(ARCH_RETURN_ADDRESS);
  registers->pc = arch_code_address(pc);
  registers->known = known;
  memcpy(registers->value, values, sizeof values);
  return STEP_DONE;
}
