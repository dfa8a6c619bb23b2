#include "backends/probe/switches.h"

// What an instruction means for a switch. Registers have their DWARF numbers.
struct effect {
  enum {
    EFFECT_NONE,
    EFFECT_CONSTANT,    // destination = value
    EFFECT_COPY,        // destination = operand, or its low bits
    EFFECT_MASK,        // destination is at most value
    EFFECT_COMPARE,     // operand with value
    EFFECT_IF_ABOVE,    // a branch
    EFFECT_IF_AT_MOST,  // the opposite
    EFFECT_LOAD,        // destination = entry `second` of the table at `first`, or at value
    EFFECT_ADD,         // destination = first + (second << shift)
    EFFECT_JUMP,        // to first
    EFFECT_JUMP_LOADED, // to what a load would give
  } kind;
  uint8_t destination, first, second, entry_bytes, shift;
  bool is_signed, keeps_flags;
  uint64_t operand; // a register plus 1, or a larger number for a place in memory
  uint64_t value;
};

#ifdef __x86_64__
static uint8_t numbered(unsigned low, unsigned is_high) {
  return is_high ? (uint8_t)(8 + (low & 7)) : (const uint8_t[]){0, 2, 1, 3, 7, 6, 4, 5}[low & 7];
}

static struct effect effect_of(uint64_t address, const uint8_t *bytes,
                               struct instruction instruction) {
  uint8_t padded[24] = {0};
  memcpy(padded, bytes, instruction.length);
  const uint8_t *at = padded + (padded[0] == 0x3e || padded[0] == 0x66);
  unsigned rex = (*at & 0xf0) == 0x40 ? *at++ : 0, opcode = *at++;
  opcode = opcode == 0x0f ? 0x100U | *at++ : opcode;
  unsigned mode = at[0] >> 6, extension = at[0] >> 3 & 7;
  bool has_sib = mode != 3 && (at[0] & 7) == 4, has_no_base = !mode && (at[has_sib] & 7) == 5;
  size_t size = 1U + has_sib + (mode == 1 ? 1U : mode == 2 || has_no_base ? 4U : 0U);
  uint8_t reg = numbered(extension, rex & 4), rm = numbered(at[has_sib], rex & 1);
  uint64_t next = address + instruction.length, place = 0;
  uint32_t displacement;
  memcpy(&place, at, size);
  memcpy(&displacement, at + 1 + has_sib, sizeof displacement);
  place = instruction.has_rip_operand ? next + (uint64_t)instruction.offset
                                      : (place & ~UINT64_C(0x38)) << 2 | (rex & 3);
  struct effect effect = {.destination = reg,
                          .first = has_no_base ? NO_REGISTER : rm,
                          .second = numbered(at[1] >> 3, rex & 2),
                          .entry_bytes = (uint8_t)(1 << (at[1] >> 6)),
                          .operand = mode == 3 ? rm + 1U : place | UINT64_C(1) << 63,
                          .value = has_no_base ? displacement : 0};
  bool is_indexed = has_sib && !mode;
  switch (opcode) {
  case 0x01:
    return mode == 3 && rex & 8 ? (struct effect){EFFECT_ADD, rm, rm, reg} : (struct effect){0};
  case 0x24 ... 0x25:
  case 0x3c ... 0x3d:
    return (struct effect){opcode == 0x25  ? EFFECT_MASK
                           : opcode > 0x25 ? EFFECT_COMPARE
                                           : EFFECT_NONE,
                           .operand = 1,
                           .value = (uint32_t)instruction.offset & (opcode & 1 ? ~0U : 0xff)};
  case 0x63:
    effect.kind = is_indexed && effect.entry_bytes == 4 ? EFFECT_LOAD : EFFECT_COPY;
    effect.is_signed = effect.keeps_flags = true;
    return effect;
  case 0x76 ... 0x77:
  case 0x186 ... 0x187:
    return (struct effect){opcode & 1 ? EFFECT_IF_ABOVE : EFFECT_IF_AT_MOST};
  case 0x80 ... 0x83:
    effect.kind = extension == 7                                  ? EFFECT_COMPARE
                  : extension == 4 && mode == 3 && opcode != 0x80 ? EFFECT_MASK
                                                                  : EFFECT_NONE;
    effect.destination = rm;
    memcpy(&displacement, at + size, sizeof displacement);
    effect.value = opcode == 0x83 && displacement > INT8_MAX ? UINT32_MAX : displacement;
    return effect;
  case 0x89:
    return (struct effect){mode == 3 ? EFFECT_COPY : EFFECT_NONE, rm, .keeps_flags = true,
                           .operand = reg + 1U};
  case 0x8b:
  case 0x1b6 ... 0x1b7:
    effect.kind = opcode == 0x8b && rex & 8 && is_indexed && effect.entry_bytes == 8 ? EFFECT_LOAD
                                                                                     : EFFECT_COPY;
    effect.keeps_flags = true;
    return effect;
  case 0x8d:
    if (instruction.has_rip_operand)
      return (struct effect){EFFECT_CONSTANT, reg, .keeps_flags = true, .value = place};
    effect.kind = is_indexed && !has_no_base && effect.entry_bytes == 1 ? EFFECT_ADD : EFFECT_NONE;
    return effect;
  case 0xb8:
    return (struct effect){EFFECT_CONSTANT, numbered(0, rex & 1), .keeps_flags = true,
                           .value = (uint32_t)instruction.offset};
  case 0xff:
    effect.kind = extension != 4                          ? EFFECT_NONE
                  : mode == 3                             ? EFFECT_JUMP
                  : is_indexed && effect.entry_bytes == 8 ? EFFECT_JUMP_LOADED
                                                          : EFFECT_NONE;
    return effect;
  default:
    return (struct effect){0};
  }
}
#else
static struct effect effect_of(uint64_t address, const uint8_t *bytes,
                               struct instruction instruction) {
  uint32_t word;
  memcpy(&word, bytes, sizeof word);
  struct effect effect = {EFFECT_NONE, word & 31, word >> 5 & 31, word >> 16 & 31,
                          .keeps_flags = true};
  if ((word & 0x1f000000) == 0x10000000) { // adr, adrp
    int64_t distance =
        (int64_t)((((word >> 3 & 0x1ffffc) | (word >> 29 & 3)) ^ 0x100000)) - 0x100000;
    effect.kind = EFFECT_CONSTANT;
    effect.value = word >> 31 ? (address & ~UINT64_C(0xfff)) + ((uint64_t)distance << 12)
                              : address + (uint64_t)distance;
  } else if (instruction.operation == OPERATION_CONSTANT) {
    effect.kind = EFFECT_CONSTANT;
    effect.value = (uint64_t)instruction.offset;
  } else if ((word & 0x7fe0ffe0) == 0x2a0003e0) { // mov
    effect.kind = EFFECT_COPY;
    effect.operand = effect.second + 1U;
  } else if ((word & 0x7fc0001f) == 0x7100001f) { // cmp
    effect =
        (struct effect){EFFECT_COMPARE, .operand = effect.first + 1U, .value = word >> 10 & 0xfff};
  } else if ((word & 0xff00001e) == 0x54000008) { // b.hi, b.ls
    effect.kind = word & 1 ? EFFECT_IF_AT_MOST : EFFECT_IF_ABOVE;
  } else if ((word & 0x3f200c00) == 0x38200800 && word >> 22 & 3 && word >> 30 != 3) { // ldr
    effect.kind = word >> 30 && !(word >> 12 & 1) ? EFFECT_NONE : EFFECT_LOAD;
    effect.entry_bytes = (uint8_t)(1 << (word >> 30));
    effect.is_signed = word >> 23 & 1;
  } else if ((word & 0xffc00000) == 0x8b000000) { // add, extended or shifted
    effect.kind = EFFECT_ADD;
    effect.is_signed = word >> 21 & 1 && word >> 15 & 1;
    effect.shift = (uint8_t)(word >> 10 & (word >> 21 & 1 ? 7 : 63));
  } else {
    effect.kind = instruction.operation == OPERATION_JUMP_INDIRECT ? EFFECT_JUMP : EFFECT_NONE;
    effect.keeps_flags = instruction.operation != OPERATION_OTHER;
  }
  return effect;
}
#endif

static uint64_t constant_in(const struct switch_state *state, uint8_t number) {
  return number < GENERAL_REGISTER_COUNT ? state->constants[number] : 0;
}

static uint16_t count_of(const struct switch_state *state, uint64_t operand) {
  return operand - 1 < GENERAL_REGISTER_COUNT ? state->counts[operand - 1]
         : operand == state->bounded          ? state->bounded_count
                                              : 0;
}

static uint16_t count_up_to(uint64_t most) {
  return most < LIMIT_PROBE_SWITCH_CASES ? (uint16_t)(most + 1) : 0;
}

static bool find_loaded(const struct switch_state *state, struct effect effect,
                        struct switch_table *table) {
  *table = (struct switch_table){effect.value ?: constant_in(state, effect.first),
                                 .count = count_of(state, effect.second + 1U),
                                 .entry_bytes = effect.entry_bytes, .is_signed = effect.is_signed};
  return table->address && table->count;
}

static void forget(struct switch_state *state, uint64_t registers) {
  for (unsigned i = 0; i < GENERAL_REGISTER_COUNT; i++)
    if (registers >> i & 1) {
      state->constants[i] = state->counts[i] = 0;
      state->compared_count = state->compared == i + 1 ? 0 : state->compared_count;
    }
  state->entry_in &= (uint32_t)~registers;
  state->target_in &= (uint32_t)~registers;
}

static void note_bound(struct switch_state *state) {
  if (state->compared - 1 < GENERAL_REGISTER_COUNT) {
    state->counts[state->compared - 1] = state->compared_count;
  } else {
    state->bounded = state->compared;
    state->bounded_count = state->compared_count;
  }
}

static void step_add(struct switch_state *state, struct effect effect, uint64_t written) {
  bool is_first = state->entry_in >> effect.first & 1 && !effect.shift;
  uint64_t base = constant_in(state, is_first ? effect.second : effect.first);
  bool is_target = base && (is_first || state->entry_in >> effect.second & 1);
  forget(state, written);
  if (!is_target)
    return;
  state->table.base = base;
  state->table.shift = effect.shift;
  state->table.is_signed |= effect.is_signed;
  state->entry_in = 0;
  state->target_in = 1U << effect.destination;
}

void switch_state_step(struct switch_state *state, uint64_t address, const uint8_t *bytes,
                       struct instruction instruction, bool is_taken) {
  struct effect effect = effect_of(address, bytes, instruction);
  uint64_t written = instruction_is_call(instruction)         ? ~arch_preserved_registers
                     : instruction.operation == OPERATION_POP ? operand_bit(instruction.destination)
                                                              : instruction_written(instruction);
  // The decoder leaves out what x86 writes without naming it.
  if (!ARCH_HAS_LINK_REGISTER && instruction.operation == OPERATION_OTHER && !effect.kind &&
      !effect.keeps_flags)
    written |= register_bit(0) | register_bit(1);
  uint64_t constant =
      instruction.operation == OPERATION_MOVE ? constant_in(state, instruction.source) : 0;
  uint16_t count = effect.kind == EFFECT_MASK   ? count_up_to(effect.value)
                   : effect.kind == EFFECT_COPY ? count_of(state, effect.operand)
                                                : 0;
  struct switch_table table;
  bool is_entry = effect.kind == EFFECT_LOAD && find_loaded(state, effect, &table);
  if (effect.kind == EFFECT_ADD)
    step_add(state, effect, written);
  else
    forget(state, written);
  if (effect.kind != EFFECT_CONSTANT)
    state->bounded_count = 0;
  if (constant && instruction.destination < GENERAL_REGISTER_COUNT)
    state->constants[instruction.destination] = constant + (uint64_t)instruction.offset;
  if (effect.destination < GENERAL_REGISTER_COUNT && effect.kind == EFFECT_CONSTANT)
    state->constants[effect.destination] = effect.value;
  if (effect.destination < GENERAL_REGISTER_COUNT && count)
    state->counts[effect.destination] = count;
  if (is_entry) {
    state->table = table;
    state->entry_in = table.entry_bytes < 8 ? 1U << effect.destination : 0;
    state->target_in = table.entry_bytes < 8 ? 0 : 1U << effect.destination;
  }
  if (state->compared_count && effect.kind == (is_taken ? EFFECT_IF_AT_MOST : EFFECT_IF_ABOVE))
    note_bound(state);
  if (effect.kind == EFFECT_COMPARE) {
    state->compared = effect.operand;
    state->compared_count = count_up_to(effect.value);
  } else if (!effect.keeps_flags) {
    state->compared_count = 0;
  }
}

bool switch_state_find_table(const struct switch_state *state, const uint8_t *bytes,
                             struct instruction instruction, struct switch_table *table) {
  struct effect effect = effect_of(0, bytes, instruction);
  *table = state->table;
  return effect.kind == EFFECT_JUMP_LOADED
             ? find_loaded(state, effect, table)
             : effect.kind == EFFECT_JUMP && state->target_in >> effect.first & 1;
}

bool switch_table_read(const struct switch_table *table, const struct elf_file *elf, size_t index,
                       uint64_t *target) {
  struct elf_part part;
  uint64_t entry = 0, sign = table->is_signed ? UINT64_C(1) << (8 * table->entry_bytes - 1) : 0;
  if (!elf_file_part_at(elf, table->address, &part) ||
      file_range_read(&part.bytes, index * table->entry_bytes, &entry, table->entry_bytes) < 0)
    return false;
  *target = table->base + (((entry ^ sign) - sign) << table->shift);
  return true;
}
