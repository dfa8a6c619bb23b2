#include "unwind/expression.h"

// Limit: operations of an expression. Past it: it fails.
#define LIMIT_UNWIND_EXPRESSION_STEPS 256U
// Limit: values on a DWARF expression's stack. Past it: it fails.
#define LIMIT_UNWIND_EXPRESSION_VALUE_COUNT 32U

enum {
  DW_OP_ADDR = 0x03,
  DW_OP_CONST1U = 0x08,
  DW_OP_CONST8S = 0x0f,
  DW_OP_CONSTU,
  DW_OP_CONSTS,
  DW_OP_DUP,
  DW_OP_DROP,
  DW_OP_OVER,
  DW_OP_PICK,
  DW_OP_SWAP,
  DW_OP_ROT,
  DW_OP_ABS = 0x19,
  DW_OP_AND,
  DW_OP_DIV,
  DW_OP_MINUS,
  DW_OP_MOD,
  DW_OP_MUL,
  DW_OP_NEG,
  DW_OP_NOT,
  DW_OP_OR,
  DW_OP_PLUS,
  DW_OP_PLUS_UCONST,
  DW_OP_SHL,
  DW_OP_SHR,
  DW_OP_SHRA,
  DW_OP_XOR,
  DW_OP_BRA,
  DW_OP_EQ,
  DW_OP_GE,
  DW_OP_GT,
  DW_OP_LE,
  DW_OP_LT,
  DW_OP_NE,
  DW_OP_SKIP,
  DW_OP_LIT0,
  DW_OP_REG0 = 0x50,
  DW_OP_REGX = 0x90,
  DW_OP_BREGX = 0x92,
  DW_OP_DEREF_SIZE = 0x94,
  DW_OP_NOP = 0x96,
};

struct machine {
  const struct expression_frame *frame;
  struct cursor whole, code;
  uint64_t values[LIMIT_UNWIND_EXPRESSION_VALUE_COUNT];
  size_t depth;
  enum step status; // the first failure
};

static void machine_fail(struct machine *machine, enum step status) {
  if (machine->status == STEP_DONE)
    machine->status = status;
}

static void push(struct machine *machine, uint64_t value) {
  if (machine->depth < ARRAY_SIZE(machine->values))
    machine->values[machine->depth++] = value;
  else
    machine_fail(machine, STEP_BAD);
}

static uint64_t peek(struct machine *machine, size_t below_top) {
  if (below_top < machine->depth)
    return machine->values[machine->depth - 1 - below_top];
  machine_fail(machine, STEP_BAD);
  return 0;
}

static uint64_t pop(struct machine *machine) {
  uint64_t value = peek(machine, 0);
  machine->depth -= machine->depth > 0;
  return value;
}

static void push_register(struct machine *machine, uint64_t number, bool has_offset) {
  uint64_t value = 0;
  int64_t offset = has_offset ? cursor_sleb128(&machine->code) : 0;
  machine_fail(machine, expression_register(machine->frame, number, offset, &value));
  push(machine, value);
}

static void dereference(struct machine *machine, size_t size) {
  const struct stack_copy *stack = machine->frame->stack;
  uint64_t address = pop(machine), value = 0;
  if (size == 0 || size > sizeof value)
    machine_fail(machine, STEP_BAD);
  else if (stack->red_zone_guess && address < stack->start &&
           stack->start - address <= ARCH_RED_ZONE_BYTES)
    value = stack->red_zone_guess;
  else if (!stack_read(stack, address, size, &value))
    machine_fail(machine, STEP_OUTSIDE_COPY);
  push(machine, value);
}

static void branch(struct machine *machine, bool is_taken) {
  int16_t distance = (int16_t)cursor_u16(&machine->code);
  if (!is_taken || machine->code.failed)
    return;
  int64_t target = machine->code.at - machine->whole.at + distance;
  machine->code = machine->whole;
  cursor_take(&machine->code, (uint64_t)target);
}

// Moves the top value down past `count` others.
static void sink_top(struct machine *machine, size_t count) {
  uint64_t top = peek(machine, 0);
  peek(machine, count);
  if (machine->status != STEP_DONE)
    return;
  uint64_t *slot = &machine->values[machine->depth - 1 - count];
  memmove(slot + 1, slot, count * sizeof *slot);
  *slot = top;
}

static uint64_t combine(struct machine *machine, uint8_t operation, uint64_t left, uint64_t right) {
  int64_t signed_left = (int64_t)left, signed_right = (int64_t)right;
  switch (operation) {
  case DW_OP_AND:
    return left & right;
  case DW_OP_OR:
    return left | right;
  case DW_OP_XOR:
    return left ^ right;
  case DW_OP_PLUS:
    return left + right;
  case DW_OP_MINUS:
    return left - right;
  case DW_OP_MUL:
    return left * right;
  case DW_OP_DIV:
    if (right == 0)
      break;
    return signed_right == -1 ? -left : (uint64_t)(signed_left / signed_right);
  case DW_OP_MOD:
    if (right == 0)
      break;
    return left % right;
  case DW_OP_SHL:
    return right < 64 ? left << right : 0;
  case DW_OP_SHR:
    return right < 64 ? left >> right : 0;
  case DW_OP_SHRA:
    return (uint64_t)(signed_left >> MIN(right, 63));
  case DW_OP_EQ:
    return left == right;
  case DW_OP_NE:
    return left != right;
  case DW_OP_GE:
    return signed_left >= signed_right;
  case DW_OP_GT:
    return signed_left > signed_right;
  case DW_OP_LE:
    return signed_left <= signed_right;
  case DW_OP_LT:
    return signed_left < signed_right;
  default:
    break;
  }
  machine_fail(machine, STEP_BAD);
  return 0;
}

static uint64_t read_constant(struct cursor *code, uint8_t operation) {
  size_t size = (size_t)1 << ((operation - DW_OP_CONST1U) / 2);
  uint64_t value = cursor_uint(code, size), sign = UINT64_C(1) << (size * 8 - 1);
  return operation & 1 ? (value ^ sign) - sign : value;
}

static void execute(struct machine *machine, uint8_t operation) {
  struct cursor *code = &machine->code;
  uint64_t top;
  switch (operation) {
  case DW_OP_LIT0 ... DW_OP_LIT0 + 31:
    return push(machine, operation - (uint64_t)DW_OP_LIT0);
  case DW_OP_REG0 ... DW_OP_REG0 + 31:
    return push_register(machine, operation - (uint64_t)DW_OP_REG0, false);
  case DW_OP_BREG0 ... DW_OP_BREG0 + 31:
    return push_register(machine, operation - (uint64_t)DW_OP_BREG0, true);
  case DW_OP_REGX:
  case DW_OP_BREGX:
    return push_register(machine, cursor_varint(code), operation == DW_OP_BREGX);
  case DW_OP_ADDR:
    return push(machine, cursor_u64(code) + machine->frame->bias);
  case DW_OP_CONST1U ... DW_OP_CONST8S:
    return push(machine, read_constant(code, operation));
  case DW_OP_CONSTU:
  case DW_OP_CONSTS:
    return push(machine, cursor_leb128(code, operation == DW_OP_CONSTS));
  case DW_OP_DEREF:
    return dereference(machine, 8);
  case DW_OP_DEREF_SIZE:
    return dereference(machine, cursor_u8(code));
  case DW_OP_DUP:
    return push(machine, peek(machine, 0));
  case DW_OP_OVER:
    return push(machine, peek(machine, 1));
  case DW_OP_PICK:
    return push(machine, peek(machine, cursor_u8(code)));
  case DW_OP_DROP:
    pop(machine);
    return;
  case DW_OP_SWAP:
    return sink_top(machine, 1);
  case DW_OP_ROT:
    return sink_top(machine, 2);
  case DW_OP_ABS:
    top = pop(machine);
    return push(machine, (int64_t)top < 0 ? -top : top);
  case DW_OP_NEG:
    return push(machine, -pop(machine));
  case DW_OP_NOT:
    return push(machine, ~pop(machine));
  case DW_OP_PLUS_UCONST:
    return push(machine, pop(machine) + cursor_varint(code));
  case DW_OP_SKIP:
    return branch(machine, true);
  case DW_OP_BRA:
    return branch(machine, pop(machine) != 0);
  case DW_OP_NOP:
    return;
  default:
    top = pop(machine);
    return push(machine, combine(machine, operation, pop(machine), top));
  }
}

enum step expression_run(struct cursor code, const struct expression_frame *frame,
                         const uint64_t *first, uint64_t *result) {
  struct machine machine = {.frame = frame, .whole = code, .code = code, .status = STEP_DONE};
  if (first)
    push(&machine, *first);
  for (unsigned steps = 0; cursor_left(&machine.code) && machine.status == STEP_DONE; steps++) {
    if (steps == LIMIT_UNWIND_EXPRESSION_STEPS)
      return STEP_BAD;
    execute(&machine, cursor_u8(&machine.code));
  }
  *result = pop(&machine);
  return machine.code.failed ? STEP_BAD : machine.status;
}
