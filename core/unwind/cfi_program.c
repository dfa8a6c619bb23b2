#include "unwind/cfi_program.h"

#include "unwind/expression.h"

// Limit: nested `DW_CFA_remember_state`. Past it: the rules are not used.
#define LIMIT_UNWIND_REMEMBERED_ROW_COUNT 16U

enum {
  DW_CFA_NOP,
  DW_CFA_SET_LOC,
  DW_CFA_ADVANCE_LOC1,
  DW_CFA_ADVANCE_LOC2,
  DW_CFA_ADVANCE_LOC4,
  DW_CFA_OFFSET_EXTENDED,
  DW_CFA_RESTORE_EXTENDED,
  DW_CFA_UNDEFINED,
  DW_CFA_SAME_VALUE,
  DW_CFA_REGISTER,
  DW_CFA_REMEMBER_STATE,
  DW_CFA_RESTORE_STATE,
  DW_CFA_DEF_CFA,
  DW_CFA_DEF_CFA_REGISTER,
  DW_CFA_DEF_CFA_OFFSET,
  DW_CFA_DEF_CFA_EXPRESSION,
  DW_CFA_EXPRESSION,
  DW_CFA_OFFSET_EXTENDED_SF,
  DW_CFA_DEF_CFA_SF,
  DW_CFA_DEF_CFA_OFFSET_SF,
  DW_CFA_VAL_OFFSET,
  DW_CFA_VAL_OFFSET_SF,
  DW_CFA_VAL_EXPRESSION,
  DW_CFA_AARCH64_NEGATE_RA_STATE_WITH_PC = 0x2c,
  DW_CFA_AARCH64_NEGATE_RA_STATE,
  DW_CFA_GNU_ARGS_SIZE,
  DW_CFA_GNU_NEGATIVE_OFFSET_EXTENDED,
  // These three have an operand in their low bits.
  DW_CFA_ADVANCE_LOC = 0x40,
  DW_CFA_OFFSET = 0x80,
  DW_CFA_RESTORE = 0xc0,
  DW_CFA_OPERAND_MASK = 0x3f,
};

// While the program runs, an expression's offset counts from the start of its instructions.
struct rules {
  struct rule cfa; // the last register and offset, which outlive an expression
  struct rule cfa_expression;
  struct rule registers[ARCH_REGISTER_COUNT];
};

struct program {
  struct cfi_reader *reader;
  const struct cfi_section *section;
  const struct fde *fde;
  const uint8_t *instructions; // the CIE's, then the FDE's
  struct cursor code;
  uint64_t address, location, end;
  int32_t deepest; // the most stack that the function is known to have claimed so far
  bool is_done;
  size_t remembered_count;
  struct rules now, initial;
  struct rules *remembered;
};

static int32_t scale(struct program *program, uint64_t value, int64_t factor) {
  int32_t product = 0;
  if (__builtin_mul_overflow((int64_t)value, factor, &product))
    cursor_fail(&program->code);
  return product;
}

static int32_t read_factored(struct program *program, bool is_signed) {
  return scale(program, cursor_leb128(&program->code, is_signed),
               program->reader->cie.data_alignment);
}

// A register that is not tracked keeps a number that is never known.
static uint8_t read_register(struct program *program) {
  uint64_t number = cursor_varint(&program->code);
  return (uint8_t)MIN(number, UINT8_MAX);
}

static void set_rule(struct program *program, uint8_t number, struct rule rule) {
  if (number < ARCH_REGISTER_COUNT)
    program->now.registers[number] = rule;
}

static void restore_rule(struct program *program, uint8_t number) {
  if (number < ARCH_REGISTER_COUNT)
    program->now.registers[number] = program->initial.registers[number];
}

// Most expressions are a register plus an offset, perhaps with a load, and need no machine.
static struct rule read_expression(struct program *program, bool is_address) {
  uint64_t size = cursor_varint(&program->code);
  struct cursor expression = cursor_slice(&program->code, size), simple = expression;
  if (expression.failed || size > LIMIT_UNWIND_EXPRESSION_BYTES) {
    cursor_fail(&program->code);
    return (struct rule){0};
  }
  unsigned base = cursor_u8(&simple) - (unsigned)DW_OP_BREG0;
  int64_t offset = cursor_sleb128(&simple);
  bool loads = !is_address && cursor_left(&simple) == 1 && *simple.at == DW_OP_DEREF;
  if (base < 32 && !simple.failed && cursor_left(&simple) == loads && offset == (int32_t)offset) {
    struct rule rule = rule_register(base, (int32_t)offset);
    rule.is_address = is_address || loads;
    return rule;
  }
  return (struct rule){.kind = RULE_EXPRESSION,
                       .size = (uint8_t)size,
                       .is_address = is_address,
                       .offset = (int32_t)(expression.at - program->instructions)};
}

static void note_depth(struct program *program) {
  const struct rules *now = &program->now;
  bool is_measured = now->cfa.base == ARCH_SP && now->cfa_expression.kind == RULE_UNSET;
  program->deepest = is_measured ? MAX(program->deepest, now->cfa.offset) : INT32_MAX;
}

static void move_to(struct program *program, uint64_t location) {
  note_depth(program);
  if (location > program->address) {
    program->end = MIN(program->end, location);
    program->is_done = true;
  } else if (location < program->location) {
    cursor_fail(&program->code);
  } else {
    program->location = location;
  }
}

static void advance(struct program *program, uint64_t steps) {
  move_to(program, program->location + steps * program->reader->cie.code_alignment);
}

static void set_location(struct program *program) {
  struct cfi_reader *reader = program->reader;
  ptrdiff_t position = program->code.at - (program->instructions + LIMIT_UNWIND_CIE_BYTES);
  struct pointer_bases bases = {
      .here = program->section->part.address + program->fde->program_offset + (uint64_t)position,
      .function = program->fde->start,
      .file = program->section->file,
      .blocks = reader->blocks,
  };
  move_to(program, cfi_pointer_read(&program->code, reader->cie.pointer_encoding, bases));
}

static void define_cfa(struct program *program, uint8_t base, int32_t offset) {
  program->now.cfa = rule_register(base, offset);
  program->now.cfa_expression.kind = RULE_UNSET;
}

// The instructions whose first operand is a register.
static void execute_on_register(struct program *program, uint8_t operation, uint8_t number) {
  switch (operation) {
  case DW_CFA_OFFSET_EXTENDED:
  case DW_CFA_OFFSET_EXTENDED_SF:
    return set_rule(program, number,
                    rule_saved_at(read_factored(program, operation == DW_CFA_OFFSET_EXTENDED_SF)));
  case DW_CFA_GNU_NEGATIVE_OFFSET_EXTENDED:
    return set_rule(program, number,
                    rule_saved_at(scale(program, (uint64_t)read_factored(program, false), -1)));
  case DW_CFA_VAL_OFFSET:
  case DW_CFA_VAL_OFFSET_SF:
    return set_rule(
        program, number,
        (struct rule){.kind = RULE_CFA,
                      .offset = read_factored(program, operation == DW_CFA_VAL_OFFSET_SF)});
  case DW_CFA_RESTORE_EXTENDED:
    return restore_rule(program, number);
  case DW_CFA_UNDEFINED:
    return set_rule(program, number, (struct rule){.kind = RULE_UNDEFINED});
  case DW_CFA_SAME_VALUE:
    return set_rule(program, number, (struct rule){.kind = RULE_SAME});
  case DW_CFA_REGISTER:
    return set_rule(program, number, rule_register(read_register(program), 0));
  case DW_CFA_EXPRESSION:
  case DW_CFA_VAL_EXPRESSION:
    return set_rule(program, number, read_expression(program, operation == DW_CFA_EXPRESSION));
  case DW_CFA_DEF_CFA:
    return define_cfa(program, number, scale(program, cursor_varint(&program->code), 1));
  case DW_CFA_DEF_CFA_SF:
    return define_cfa(program, number, read_factored(program, true));
  case DW_CFA_DEF_CFA_REGISTER:
    return define_cfa(program, number, program->now.cfa.offset);
  default:
    return cursor_fail(&program->code);
  }
}

static void execute(struct program *program, uint8_t operation) {
  struct cursor *code = &program->code;
  uint8_t operand = operation & DW_CFA_OPERAND_MASK;
  switch (operation) {
  case DW_CFA_ADVANCE_LOC ... DW_CFA_OFFSET - 1:
    return advance(program, operand);
  case DW_CFA_OFFSET ... DW_CFA_RESTORE - 1:
    return set_rule(program, operand, rule_saved_at(read_factored(program, false)));
  case DW_CFA_RESTORE ... UINT8_MAX:
    return restore_rule(program, operand);
  case DW_CFA_ADVANCE_LOC1:
    return advance(program, cursor_u8(code));
  case DW_CFA_ADVANCE_LOC2:
    return advance(program, cursor_u16(code));
  case DW_CFA_ADVANCE_LOC4:
    return advance(program, cursor_u32(code));
  case DW_CFA_SET_LOC:
    return set_location(program);
  case DW_CFA_DEF_CFA_OFFSET:
    program->now.cfa.offset = scale(program, cursor_varint(code), 1);
    return;
  case DW_CFA_DEF_CFA_OFFSET_SF:
    program->now.cfa.offset = read_factored(program, true);
    return;
  case DW_CFA_DEF_CFA_EXPRESSION:
    program->now.cfa_expression = read_expression(program, false);
    return;
  case DW_CFA_REMEMBER_STATE:
    if (program->remembered_count == LIMIT_UNWIND_REMEMBERED_ROW_COUNT)
      return cursor_fail(code);
    program->remembered[program->remembered_count++] = program->now;
    return;
  case DW_CFA_RESTORE_STATE:
    if (program->remembered_count == 0)
      return cursor_fail(code);
    program->now = program->remembered[--program->remembered_count];
    return;
  case DW_CFA_GNU_ARGS_SIZE:
    cursor_varint(code);
    return;
  case DW_CFA_AARCH64_NEGATE_RA_STATE_WITH_PC:
  case DW_CFA_AARCH64_NEGATE_RA_STATE: // every return address is stripped, signed or not
    if (!ARCH_HAS_LINK_REGISTER)
      cursor_fail(code);
    return;
  case DW_CFA_NOP:
    return;
  default:
    return execute_on_register(program, operation, read_register(program));
  }
}

static bool run(struct program *program, struct cursor code) {
  program->code = code;
  while (cursor_left(&program->code) && !program->is_done)
    execute(program, cursor_u8(&program->code));
  return !program->code.failed;
}

// A row outlives the instructions, so it takes its own copy of each expression.
static bool keep_expression(const struct program *program, struct row *row, struct rule *rule,
                            size_t *used) {
  if (rule->kind != RULE_EXPRESSION)
    return true;
  if (rule->size > sizeof row->expressions - *used)
    return false;
  memcpy(row->expressions + *used, program->instructions + rule->offset, rule->size);
  rule->offset = (int32_t)*used;
  *used += rule->size;
  return true;
}

static bool finish(struct program *program, struct row *row) {
  const struct rules *now = &program->now;
  note_depth(program);
  row_clear(row);
  row->start = program->location;
  row->end = program->end;
  row->cfa = now->cfa_expression.kind == RULE_UNSET ? now->cfa : now->cfa_expression;
  row->return_register = program->reader->cie.return_register;
  row->is_signal_frame = program->reader->cie.is_signal_frame;
  size_t used = 0;
  for (unsigned number = 0; number < ARCH_REGISTER_COUNT; number++) {
    struct rule *rule = &row->registers[number];
    *rule = now->registers[number];
    if (rule->kind == RULE_CFA && rule->offset < -program->deepest)
      row->in_red_zone |= register_bit(number);
    if (!keep_expression(program, row, rule, &used))
      return false;
  }
  return keep_expression(program, row, &row->cfa, &used);
}

bool cfi_program_run(struct cfi_reader *reader, const struct cfi_section *section,
                     const struct fde *fde, uint64_t address, struct row *row) {
  uint64_t size = fde->next_offset - fde->program_offset;
  if (size > LIMIT_UNWIND_FDE_BYTES || reader->cie.return_register >= ARCH_REGISTER_COUNT)
    return false;
  reader->work += size;
  AUTO_FREE uint8_t *instructions = malloc(LIMIT_UNWIND_CIE_BYTES + size);
  if (!instructions)
    return false;
  struct rules remembered[LIMIT_UNWIND_REMEMBERED_ROW_COUNT];
  struct program program = {
      .reader = reader,
      .section = section,
      .fde = fde,
      .instructions = instructions,
      .address = address,
      .location = fde->start,
      .end = fde->end,
      .remembered = remembered,
  };
  size_t common_size = cursor_left(&reader->cie.program);
  memcpy(instructions, reader->cie.program.at, common_size);
  if (!run(&program, cursor_make(instructions, common_size)))
    return false;
  program.initial = program.now;
  return run(&program, block_cache_read(reader->blocks, &section->part.bytes, fde->program_offset,
                                        instructions + LIMIT_UNWIND_CIE_BYTES, size)) &&
         finish(&program, row);
}
