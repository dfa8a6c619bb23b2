// What a path through AArch64 code says about its frame.
#include "unwind/aarch64.h"

#define PLT_HEAD_PUSH 0xa9bf7bf0U // stp x16, x30, [sp, #-16]!

static bool is_entry_link(struct value value) {
  return value_is_from(value, ARCH_RETURN_ADDRESS) && value.offset == 0;
}

// A PLT entry or a linker's veneer: adrp x16, up to three more instructions, and br x16 or x17.
// Returns the address of the first, or 0.
static uint64_t stub_start(struct code *code, uint64_t jump, uint8_t target) {
  for (uint64_t back = 8; back <= 16 && (target == 16 || target == 17); back += 4)
    if ((a64_word(code, jump - back) & 0x9f00001f) == 0x90000010)
      return jump - back;
  return 0;
}

// Whether the path has loaded the frame pointer and the link register from the frame record.
static bool has_left_by_record(const struct path *path, struct value target) {
  struct value fp = path->registers[ARCH_FP];
  return fp.kind == VALUE_LOADED && fp.base == ARCH_FP && fp.offset == 0 && !fp.addend &&
         target.kind == VALUE_LOADED && target.base == ARCH_FP && target.offset == 8;
}

// A path that runs on from a call that never returns has lost the link register, and finds no exit.
enum confidence arch_row_from_exit(struct code *code, const struct path *path,
                                   struct instruction exit, struct row *row) {
  bool is_return = exit.operation == OPERATION_RETURN && exit.source != NO_REGISTER;
  struct value cfa = path->registers[ARCH_SP];
  struct value target = path->registers[is_return ? exit.source : ARCH_RETURN_ADDRESS];
  uint64_t stub = is_return ? 0 : stub_start(code, path->pc, exit.source);
  if (stub && a64_word(code, stub - 4) == PLT_HEAD_PUSH)
    cfa = value_plus(cfa, 16);
  // V8's builtins pop a number of arguments that only they know.
  bool is_loose = cfa.kind == VALUE_UNKNOWN && has_left_by_record(path, target);
  if (is_loose)
    cfa = (struct value){.kind = VALUE_REGISTER, .base = ARCH_FP, .offset = 16};
  // A stack pointer loaded from anywhere but the stack is a jump to some other frame.
  bool is_known = cfa.kind == VALUE_REGISTER
                      ? cfa.base != ARCH_SP || cfa.offset >= 0
                      : cfa.kind == VALUE_LOADED && (cfa.base == ARCH_SP || cfa.base == ARCH_FP);
  struct rule return_rule = rule_for_value(target, cfa);
  if (!is_known || return_rule.kind == RULE_UNDEFINED ||
      (target.kind == VALUE_LOADED && target.base == ARCH_SP && target.offset < 0))
    return CONFIDENCE_NONE;
  path_describe_exit(path, cfa, row);
  row->has_loose_cfa = is_loose;
  row->registers[ARCH_RETURN_ADDRESS] = is_entry_link(target) ? (struct rule){0} : return_rule;
  // An indirect jump may be a switch, unless an epilogue came before it.
  bool has_epilogue = return_rule.kind == RULE_CFA && return_rule.offset < 0;
  return is_return || stub || has_epilogue ? CONFIDENCE_STRONG : CONFIDENCE_WEAK;
}

bool arch_row_from_entry(const struct path *path, struct row *row) {
  struct value fp = path->registers[ARCH_FP];
  bool has_record = value_is_from(fp, ARCH_SP) && is_entry_link(path_load(path, value_plus(fp, 8)));
  unsigned base = has_record ? ARCH_FP : ARCH_SP;
  if (!has_record && path_depth(path) < 0)
    return false;
  row_clear(row);
  row->cfa = rule_register(base, -path->registers[base].offset);
  path_describe_saves(path, 0, row);
  return row->registers[ARCH_RETURN_ADDRESS].kind != RULE_UNDEFINED;
}

static bool has_saved_link(const struct path *path) {
  for (size_t i = 0; i < path->store_count; i++)
    if (is_entry_link(path->stores[i].value))
      return true;
  return false;
}

// A function saves the link register once and before any call, and returns with all as it was.
enum conduct arch_conduct(const struct path *path, struct instruction next) {
  int32_t depth = path_depth(path);
  bool has_link = is_entry_link(path->registers[ARCH_RETURN_ADDRESS]);
  if (depth < 0 && depth != UNKNOWN_DEPTH)
    return CONDUCT_WRONG;
  if (instruction_is_call(next))
    return has_saved_link(path) ? CONDUCT_RIGHT : CONDUCT_WRONG;
  if (next.operation == OPERATION_RETURN && next.source == ARCH_RETURN_ADDRESS)
    return has_link && depth <= 0 ? CONDUCT_RIGHT : CONDUCT_WRONG;
  if (next.operation == OPERATION_STORE && next.destination == ARCH_SP && next.source == ARCH_FP &&
      next.second == ARCH_RETURN_ADDRESS)
    return has_link ? CONDUCT_RIGHT : CONDUCT_WRONG;
  return CONDUCT_NEUTRAL;
}

bool arch_is_system_call(struct code *code, uint64_t address) {
  return a64_word(code, address) == A64_SYSTEM_CALL;
}
