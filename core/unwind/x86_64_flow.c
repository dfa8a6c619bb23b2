// What a path through x86-64 code says about its frame.
#include "unwind/flow.h"

// The caller's stack pointer, given the stack pointer at a return and the address returned to.
static struct value cfa_at_exit(struct value sp, struct value target) {
  struct value slot = {VALUE_UNKNOWN};
  if (target.kind == VALUE_LOADED_TWICE && sp.kind == VALUE_LOADED)
    slot = sp;
  // This is not `sp` in a callee that pops its arguments, and so has moved its return address.
  if (target.kind == VALUE_LOADED && !target.addend &&
      (target.base != ARCH_SP || target.offset >= 0))
    slot = (struct value){.kind = VALUE_REGISTER, .base = target.base, .offset = target.offset};
  // vfork keeps its return address in a register, and pushes it last.
  if (target.kind == VALUE_REGISTER && !target.offset && !is_preserved(target.base) &&
      value_is_from(sp, ARCH_SP) && sp.offset == -8)
    slot = sp;
  return value_plus(slot, 8);
}

enum confidence arch_row_from_exit(struct code *code, const struct path *path,
                                   struct instruction exit, struct row *row) {
  struct value sp = path->registers[ARCH_SP];
  // The head of a PLT jumps to the loader with two words pushed.
  if (exit.operation == OPERATION_JUMP_IMPORTED && code_matches(code, path->pc - 6, "\xff\x35", 2))
    sp = value_plus(sp, 16);
  struct value target = path_load(path, sp), cfa = cfa_at_exit(sp, target);
  // A stack pointer loaded from anywhere but the stack is a jump to some other frame.
  if (cfa.kind == VALUE_UNKNOWN || cfa.base == LOST_SP ||
      (cfa.kind == VALUE_LOADED && cfa.base != ARCH_SP && cfa.base != ARCH_FP))
    return CONFIDENCE_NONE;
  path_describe_exit(path, cfa, row);
  row->registers[ARCH_RETURN_ADDRESS] = rule_for_value(target, cfa);
  // An indirect jump may be a switch. A call made with nothing on the stack more likely never
  // returns, and the path has run on through the next function.
  bool may_be_switch = exit.operation == OPERATION_JUMP_INDIRECT && !value_is_from(cfa, ARCH_FP);
  bool may_have_strayed = path->has_crossed_padding || (cfa.kind == VALUE_REGISTER &&
                                                        value_is_from(path->sp_at_call, cfa.base) &&
                                                        cfa.offset - path->sp_at_call.offset <= 8);
  return may_be_switch || may_have_strayed ? CONFIDENCE_WEAK : CONFIDENCE_STRONG;
}

bool arch_row_from_entry(const struct path *path, struct row *row) {
  struct value fp = path->registers[ARCH_FP], saved_fp = path_load(path, fp);
  bool has_frame =
      value_is_from(fp, ARCH_SP) && fp.offset == -8 && value_is_from(saved_fp, ARCH_FP);
  unsigned base = has_frame ? ARCH_FP : ARCH_SP;
  // Code that aligns the stack pointer first copies it to another register.
  for (unsigned other = 0; !value_is_from(path->registers[base], ARCH_SP); base = other++)
    if (other == GENERAL_REGISTER_COUNT)
      return false;
  if (base == ARCH_SP && path_depth(path) < 0)
    return false;
  row_clear(row);
  row->cfa = rule_register(base, 8 - path->registers[base].offset);
  row->registers[ARCH_RETURN_ADDRESS] = rule_saved_at(-8);
  path_describe_saves(path, 8, row);
  return true;
}

// Calls are aligned and returns balanced. In the middle of a function the stack is already aligned.
enum conduct arch_conduct(const struct path *path, struct instruction next) {
  int32_t depth = path_depth(path);
  if (depth == UNKNOWN_DEPTH)
    return CONDUCT_NEUTRAL;
  if (instruction_is_call(next))
    return depth % 16 == 8 ? CONDUCT_RIGHT : CONDUCT_WRONG;
  if (next.operation == OPERATION_RETURN)
    return depth == 0 ? CONDUCT_RIGHT : CONDUCT_WRONG;
  return depth < 0 ? CONDUCT_WRONG : CONDUCT_NEUTRAL;
}

bool arch_is_system_call(struct code *code, uint64_t address) {
  return code_matches(code, address, "\x0f\x05", 2);
}
