#include "debug/location.h"

#include "base/cursor.h"
#include <dwarf.h>
#include <errno.h>

// Limit: values on the stack of a variable's expression. Past it: it cannot be read.
#define LIMIT_DEBUG_LOCATION_VALUES 64U

struct machine {
  const struct location_frame *frame;
  Dwarf_Attribute *attribute;
  uint64_t stack[LIMIT_DEBUG_LOCATION_VALUES];
  size_t depth;
  bool is_broken;
};

static void push(struct machine *machine, uint64_t value) {
  if (machine->depth < LIMIT_DEBUG_LOCATION_VALUES)
    machine->stack[machine->depth++] = value;
  else
    machine->is_broken = true;
}

static uint64_t pop(struct machine *machine) {
  machine->is_broken |= !machine->depth;
  return machine->depth ? machine->stack[--machine->depth] : 0;
}

static bool run_binary(struct machine *machine, uint8_t atom) {
  uint64_t right = pop(machine), left = pop(machine), shift = MIN(right, 63);
  const struct {
    uint8_t atom;
    uint64_t result;
  } results[] = {
      {DW_OP_plus, left + right},
      {DW_OP_minus, left - right},
      {DW_OP_mul, left * right},
      {DW_OP_and, left & right},
      {DW_OP_or, left | right},
      {DW_OP_xor, left ^ right},
      {DW_OP_shl, right > 63 ? 0 : left << shift},
      {DW_OP_shr, right > 63 ? 0 : left >> shift},
      {DW_OP_shra, (uint64_t)((int64_t)left >> shift)},
  };
  for (size_t i = 0; i < ARRAY_SIZE(results); i++)
    if (results[i].atom == atom) {
      push(machine, results[i].result);
      return true;
    }
  return false;
}

// Returns 1 for an operation that is not known.
static int run_operation(struct machine *machine, const Dwarf_Op *operation) {
  const struct location_frame *frame = machine->frame;
  uint8_t atom = operation->atom;
  uint64_t value = 0, offset = 0;
  int result = 0;
  Dwarf_Attribute indexed;
  switch (atom) {
  case DW_OP_lit0 ... DW_OP_lit31:
    value = atom - (uint64_t)DW_OP_lit0;
    break;
  case DW_OP_const1u ... DW_OP_consts:
    value = operation->number;
    break;
  case DW_OP_addr:
    value = operation->number + frame->bias;
    break;
  case DW_OP_addrx:
  case DW_OP_GNU_addr_index:
    if (dwarf_getlocation_attr(machine->attribute, operation, &indexed) != 0 ||
        dwarf_formaddr(&indexed, &value) != 0)
      return 1;
    offset = frame->bias;
    break;
  case DW_OP_breg0 ... DW_OP_breg31:
    result = frame->read_register(frame->context, atom - (uint64_t)DW_OP_breg0, &value);
    offset = operation->number;
    break;
  case DW_OP_fbreg:
    result = frame->frame_base(frame->context, &value);
    offset = operation->number;
    break;
  case DW_OP_call_frame_cfa:
    result = frame->frame_address(frame->context, &value);
    break;
  case DW_OP_deref:
  case DW_OP_deref_size:
    result = frame->read_memory(frame->context, pop(machine), &value,
                                atom == DW_OP_deref ? 8 : MIN(operation->number, 8));
    break;
  case DW_OP_plus_uconst:
    value = pop(machine) + operation->number;
    break;
  case DW_OP_neg:
    value = -pop(machine);
    break;
  case DW_OP_not:
    value = ~pop(machine);
    break;
  case DW_OP_dup:
    push(machine, value = pop(machine));
    break;
  default:
    return !run_binary(machine, atom);
  }
  push(machine, value + offset);
  return result;
}

int location_evaluate(const Dwarf_Op *operations, size_t count, Dwarf_Attribute *attribute,
                      const struct location_frame *frame, struct location *location,
                      struct error *error) {
  uint8_t last = count ? operations[count - 1].atom : 0;
  Dwarf_Block block;
  if (count == 1 && ((last >= DW_OP_reg0 && last <= DW_OP_reg31) || last == DW_OP_regx)) {
    *location = (struct location){
        LOCATION_REGISTER, last == DW_OP_regx ? operations->number : last - (uint64_t)DW_OP_reg0};
    return 0;
  }
  if (count == 1 && last == DW_OP_implicit_value &&
      dwarf_getlocation_implicit_value(attribute, operations, &block) == 0 && block.length <= 8) {
    struct cursor bytes = cursor_make(block.data, block.length);
    *location = (struct location){LOCATION_VALUE, cursor_uint(&bytes, block.length)};
    return 0;
  }
  struct machine machine = {frame, attribute};
  for (size_t i = 0; i < count - (last == DW_OP_stack_value); i++) {
    uint8_t atom = operations[i].atom;
    if (atom == DW_OP_entry_value || atom == DW_OP_GNU_entry_value)
      return ERROR(error, -ENODATA, "it is optimized out here");
    if (atom == DW_OP_form_tls_address || atom == DW_OP_GNU_push_tls_address)
      return ERROR(error, -ENOTSUP, "it is thread-local, which sonde cannot read");
    int result = run_operation(&machine, &operations[i]);
    if (result)
      return result < 0 ? result
                        : ERROR(error, -ENOTSUP,
                                "its place needs DWARF operation 0x%x; try `sonde gdb`", atom);
  }
  *location = (struct location){last == DW_OP_stack_value ? LOCATION_VALUE : LOCATION_MEMORY,
                                pop(&machine)};
  if (machine.is_broken)
    return ERROR(error, -ENODATA, count ? "its DWARF is malformed" : "it is optimized out here");
  return 0;
}
