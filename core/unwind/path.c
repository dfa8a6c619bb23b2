#include "unwind/path.h"

struct value value_plus(struct value value, int32_t offset) {
  if (value.kind == VALUE_LOADED)
    return __builtin_add_overflow(value.addend, offset, &value.addend)
               ? (struct value){VALUE_UNKNOWN}
               : value;
  if (offset != 0 && (value.kind != VALUE_REGISTER ||
                      __builtin_add_overflow(value.offset, offset, &value.offset) ||
                      value.offset < INT32_MIN / 4 || value.offset > INT32_MAX / 4))
    return (struct value){VALUE_UNKNOWN};
  return value;
}

struct rule rule_for_value(struct value value, struct value cfa) {
  if (value.kind == VALUE_LOADED_TWICE && cfa.kind == VALUE_LOADED && value.base == cfa.base &&
      value.offset == cfa.offset)
    return rule_saved_at(value.addend - cfa.addend);
  if ((value.kind != VALUE_REGISTER && value.kind != VALUE_LOADED) || value.addend ||
      value.base == LOST_SP)
    return (struct rule){.kind = RULE_UNDEFINED};
  if (value.kind == VALUE_LOADED && value_is_from(cfa, value.base))
    return rule_saved_at(value.offset - cfa.offset);
  struct rule rule = rule_register(value.base, value.offset);
  rule.is_address = value.kind == VALUE_LOADED;
  return rule;
}

struct value path_load(const struct path *path, struct value address) {
  for (size_t i = 0; i < path->store_count; i++)
    if (value_equals(path->stores[i].address, address))
      return path->stores[i].value;
  address.kind = address.kind == VALUE_REGISTER ? VALUE_LOADED
                 : address.kind == VALUE_LOADED ? VALUE_LOADED_TWICE
                                                : VALUE_UNKNOWN;
  return address;
}

// Stores that cannot be the saving of a register are dropped, unless they overwrite one.
static void path_store(struct path *path, struct value address, struct value value, bool is_push) {
  size_t i = 0;
  while (i < path->store_count && !value_equals(path->stores[i].address, address))
    i++;
  if (i == path->store_count) {
    bool is_on_stack = value_is_from(address, ARCH_SP) || value_is_from(address, ARCH_FP);
    if (i == PATH_STORE_COUNT || !(is_push || (is_on_stack && value_is_original(value))))
      return;
    path->store_count++;
  }
  path->stores[i].address = address;
  path->stores[i].value = value;
}

static void path_pop(struct path *path, uint8_t destination) {
  struct value *sp = &path->registers[ARCH_SP], value = path_load(path, *sp);
  *sp = value_plus(*sp, 8);
  if (destination != NO_REGISTER)
    path->registers[destination] = value;
}

static void path_forget(struct path *path, uint64_t mask) {
  for (mask &= register_bit(GENERAL_REGISTER_COUNT) - 1; mask; mask &= mask - 1)
    path->registers[__builtin_ctzll(mask)].kind = VALUE_UNKNOWN;
}

static struct value path_register(const struct path *path, uint8_t number) {
  return number == NO_REGISTER ? (struct value){VALUE_UNKNOWN} : path->registers[number];
}

static void path_set(struct path *path, uint8_t number, struct value value) {
  if (number != NO_REGISTER)
    path->registers[number] = value;
}

static void execute_load(struct path *path, struct instruction load) {
  struct value base = path_register(path, load.source), address = value_plus(base, load.offset);
  if (load.writeback)
    path_set(path, load.source, value_plus(base, load.writeback));
  path_set(path, load.destination, path_load(path, address));
  if (load.is_pair)
    path_set(path, load.second, path_load(path, value_plus(address, 8)));
}

// A CPU with a link register has no push, and saves registers with plain stores.
static void execute_store(struct path *path, struct instruction store) {
  struct value base = path->registers[store.destination];
  bool may_save = ARCH_HAS_LINK_REGISTER && store.destination == ARCH_SP;
  for (int i = 0; i <= store.is_pair; i++) {
    uint8_t source = i ? store.second : store.source;
    path_store(path, value_plus(base, store.offset + 8 * i), path_register(path, source),
               may_save && is_preserved(source));
  }
  path->registers[store.destination] = value_plus(base, store.writeback);
}

static void execute_sum(struct path *path, struct instruction sum) {
  struct value term = path_register(path, sum.second), result = {VALUE_UNKNOWN};
  if (term.kind == VALUE_CONSTANT)
    result = value_plus(path_register(path, sum.source),
                        sum.operation == OPERATION_ADD ? term.offset : -term.offset);
  path_set(path, sum.destination, result);
}

void path_execute(struct path *path, struct instruction instruction) {
  struct value *registers = path->registers, source = path_register(path, instruction.source);
  path->has_crossed_padding |= path->is_after_call && instruction.operation == OPERATION_NOP;
  path->is_after_call = instruction_is_call(instruction);
  switch (instruction.operation) {
  case OPERATION_PUSH:
    if (registers[ARCH_SP].kind != VALUE_REGISTER) // each such stack is far from the others
      registers[ARCH_SP] = (struct value){
          .kind = VALUE_REGISTER, .base = LOST_SP, .offset = path->lost_count++ << 20};
    registers[ARCH_SP] = value_plus(registers[ARCH_SP], -8);
    return path_store(path, registers[ARCH_SP], source, true);
  case OPERATION_POP:
    return path_pop(path, instruction.destination);
  case OPERATION_LEAVE:
    registers[ARCH_SP] = registers[ARCH_FP];
    return path_pop(path, ARCH_FP);
  case OPERATION_MOVE:
    registers[instruction.destination] = value_plus(source, instruction.offset);
    return;
  case OPERATION_LOAD:
    return execute_load(path, instruction);
  case OPERATION_STORE:
    return execute_store(path, instruction);
  case OPERATION_CONSTANT:
    return path_set(path, instruction.destination,
                    (struct value){.kind = VALUE_CONSTANT, .offset = instruction.offset});
  case OPERATION_ADD:
  case OPERATION_SUBTRACT:
    return execute_sum(path, instruction);
  case OPERATION_CALL:
  case OPERATION_CALL_INDIRECT:
    path->has_called = true;
    if (!value_is_from(path->sp_at_call, registers[ARCH_SP].base) ||
        path->sp_at_call.offset < registers[ARCH_SP].offset)
      path->sp_at_call = registers[ARCH_SP];
    return path_forget(path, ~(arch_preserved_registers | register_bit(ARCH_SP)) |
                                 register_bit(ARCH_RETURN_ADDRESS));
  default:
    return path_forget(path, instruction.written);
  }
}

void path_describe_exit(const struct path *path, struct value cfa, struct row *row) {
  row_clear(row);
  row->cfa = rule_register(cfa.base, cfa.offset);
  row->cfa.is_address = cfa.kind == VALUE_LOADED;
  row->cfa_addend = cfa.addend;
  for (unsigned number = 0; number < GENERAL_REGISTER_COUNT; number++) {
    struct value value = path->registers[number];
    if (!is_preserved(number) || (value_is_original(value) && value.base == number))
      continue;
    row->registers[number] = rule_for_value(value, cfa);
    if (value.kind == VALUE_LOADED && value.base == ARCH_SP && value.offset < 0)
      row->in_red_zone |= register_bit(number);
  }
}

void path_describe_saves(const struct path *path, int32_t cfa_offset, struct row *row) {
  for (unsigned number = 0; number < GENERAL_REGISTER_COUNT; number++) {
    struct value value = path->registers[number];
    if (is_preserved(number) && !(value_is_original(value) && value.base == number))
      row->registers[number].kind = RULE_UNDEFINED;
  }
  for (size_t i = path->store_count; i-- > 0;) {
    struct value address = path->stores[i].address, value = path->stores[i].value;
    if (value_is_from(address, ARCH_SP) && value_is_original(value))
      row->registers[value.base] = rule_saved_at(address.offset - cfa_offset);
  }
}
