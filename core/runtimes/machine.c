#include "runtimes/machine.h"

#include "runtimes/memory.h"

enum {
  LONGEST_INSTRUCTION_BYTES = ARCH_HAS_LINK_REGISTER ? 4 : 15,
  LONGEST_CALL_BYTES = ARCH_HAS_LINK_REGISTER ? 4 : 8,
  PUSHED_BY_CALL_BYTES = ARCH_HAS_LINK_REGISTER ? 0 : 8,
  PROLOGUE_BYTES = 160,
  EPILOGUE_INSTRUCTIONS = 8,
  FOLLOWED_INSTRUCTIONS = 200,
};

struct instruction machine_decode(uint64_t address) {
  uint8_t bytes[LONGEST_INSTRUCTION_BYTES];
  if (runtime_read(bytes, sizeof bytes, address) != 0)
    return (struct instruction){OPERATION_INVALID};
  return arch_decode(cursor_make(bytes, sizeof bytes));
}

struct machine_argument machine_follow_argument(struct cursor code, unsigned index) {
  struct machine_argument found = {0};
  uint8_t argument = machine_argument_register(index);
  bool is_in_register = true, is_spilled = false;
  for (uint16_t offset = 0; is_in_register || is_spilled;) {
    struct instruction next = arch_decode(code);
    // This one has yet to run when the pc is at it.
    found.spill_end = offset + 1U;
    found.register_end = is_in_register ? found.spill_end : found.register_end;
    if (instruction_ends_path(next) || instruction_is_call(next) ||
        next.operation == OPERATION_POP || next.operation == OPERATION_LEAVE)
      break;
    uint64_t written = instruction_written(next);
    bool is_on_stack = next.operation == OPERATION_STORE && next.destination == ARCH_SP;
    if (next.operation == OPERATION_PUSH || (written & register_bit(ARCH_SP)) ||
        (is_on_stack && (next.offset == found.spill_bytes ||
                         (next.is_pair && next.offset + 8 == found.spill_bytes))))
      is_spilled = false;
    if (is_on_stack && is_in_register && !is_spilled && next.source == argument &&
        !next.writeback && (uint32_t)next.offset <= UINT16_MAX) {
      is_spilled = true;
      found.spill_bytes = (uint16_t)next.offset;
    }
    is_in_register &= !(written & register_bit(argument));
    offset += next.length;
    cursor_take(&code, next.length);
  }
  return found;
}

// On x86-64, a far call is `mov r10, ADDRESS; call r10`.
static uint64_t far_call_target(uint64_t pc) {
  bool is_far = !ARCH_HAS_LINK_REGISTER && runtime_read_uint(pc - 3, 3) == 0xd2ff41 &&
                runtime_read_uint(pc - 13, 2) == 0xba49;
  return is_far ? runtime_read_word(pc - 11) : 0;
}

bool machine_follows_call(uint64_t pc, uint64_t *target) {
  bool follows = false;
  *target = far_call_target(pc);
  for (unsigned size = ARCH_INSTRUCTION_ALIGNMENT; size <= LONGEST_CALL_BYTES && !*target;
       size += ARCH_INSTRUCTION_ALIGNMENT) {
    struct instruction call = machine_decode(pc - size);
    if (call.length != size || !instruction_is_call(call))
      continue;
    follows = true;
    *target = call.operation == OPERATION_CALL ? pc + (uint64_t)(int64_t)call.offset : 0;
  }
  return follows || *target;
}

// What an instruction adds to the stack pointer. False if it sets it in another way.
static bool add_stack_change(struct instruction instruction, int64_t *change) {
  enum operation operation = instruction.operation;
  if (operation == OPERATION_PUSH || operation == OPERATION_POP)
    *change += operation == OPERATION_POP ? 8 : -8;
  else if (operation == OPERATION_MOVE && instruction.destination == ARCH_SP &&
           instruction.source == ARCH_SP)
    *change += instruction.offset;
  else if (instruction.writeback &&
           (operation == OPERATION_LOAD ? instruction.source : instruction.destination) == ARCH_SP)
    *change += instruction.writeback;
  else
    return operation != OPERATION_LEAVE && operation != OPERATION_INVALID &&
           !(instruction_written(instruction) & register_bit(ARCH_SP));
  return true;
}

struct machine_rule machine_prologue_rule(uint64_t entry, uint64_t pc, uint32_t frame_bytes) {
  int64_t change = -PUSHED_BY_CALL_BYTES;
  bool has_saved = false;
  uint64_t at = entry;
  for (struct instruction next; pc - entry < PROLOGUE_BYTES && at < pc; at += next.length) {
    next = machine_decode(at);
    // Code that must no longer be entered has a jump written over its start.
    if (!add_stack_change(next, &change) || (at == entry && next.operation == OPERATION_JUMP))
      return (struct machine_rule){0};
    has_saved |= (next.operation == OPERATION_PUSH || next.operation == OPERATION_STORE) &&
                 next.source == ARCH_FP;
    if (frame_bytes ? has_saved && -change >= frame_bytes
                    : next.operation == OPERATION_MOVE && next.destination == ARCH_FP)
      return (struct machine_rule){0};
  }
  return (struct machine_rule){(uint32_t)-change, at == pc && change <= 0, !has_saved,
                               ARCH_HAS_LINK_REGISTER && !has_saved};
}

static bool sets_frame_pointer(struct instruction instruction) {
  return instruction.operation == OPERATION_MOVE && instruction.destination == ARCH_FP &&
         instruction.source == ARCH_SP;
}

// Follows the code, past conditional branches, to a return. With `follows_jumps` it may also end at
// a jump elsewhere, or where a frame is built.
static struct machine_rule follow(uint64_t pc, unsigned most, bool follows_jumps) {
  int64_t change = 0;
  bool restores = false;
  // Branches are not taken, except to leave a loop: then the last one that was passed is.
  uint64_t loop_end = 0, way_out = 0;
  for (unsigned i = 0; i < most; i++) {
    struct instruction next = machine_decode(pc);
    bool builds = follows_jumps && sets_frame_pointer(next);
    if (next.operation == OPERATION_RETURN || builds ||
        (follows_jumps && next.operation == OPERATION_JUMP_INDIRECT)) {
      change += builds ? 16 : PUSHED_BY_CALL_BYTES;
      return (struct machine_rule){(uint32_t)change, change >= PUSHED_BY_CALL_BYTES, !restores,
                                   ARCH_HAS_LINK_REGISTER && !restores};
    }
    pc += next.length;
    uint64_t target = pc + (uint64_t)(int64_t)next.offset;
    int64_t old_change = change;
    if (follows_jumps && next.operation == OPERATION_JUMP) {
      bool is_looping = pc == loop_end && way_out;
      loop_end = target < pc ? pc : loop_end;
      pc = is_looping ? way_out : target;
    } else if (instruction_ends_path(next) || instruction_is_call(next) ||
               !add_stack_change(next, &change)) {
      break;
    }
    if (next.operation == OPERATION_BRANCH && target >= loop_end)
      way_out = target;
    else if (change != old_change)
      way_out = 0;
    restores |= (next.operation == OPERATION_POP || next.operation == OPERATION_LOAD) &&
                next.destination == ARCH_FP;
  }
  return (struct machine_rule){0};
}

struct machine_rule machine_epilogue_rule(uint64_t pc) {
  return follow(pc, EPILOGUE_INSTRUCTIONS, false);
}

struct machine_rule machine_rule_ahead(uint64_t pc) {
  return follow(pc, FOLLOWED_INSTRUCTIONS, true);
}
