// The registers and frames of AArch64, and the pieces of its C libraries that have no rules.
#include "unwind/aarch64.h"

#define MOVE_TO_X8(number) (0xd2800008U | (uint32_t)(number) << 5)
#define MOVE_X0_FROM(number) (0xaa0003e0U | (uint32_t)(number) << 16)
#define COMPARE_X0_WITH_ZERO 0xf100001fU
#define CLEAR_X0 0xd2800000U
#define STORE_X1_AS_LINK 0xf9004c01U // str x1, [x0, #0x98]
#define LANDING_PAD 0xd503245fU      // bti c

// The kernel's ABI, spelled out so that this file builds on any machine.
enum {
  CALL_SIGNAL_RETURN = 139,
  CALL_CLONE = 220,
  CALL_CLONE3 = 435,
  USER_REGS_BYTES = (ARCH_REGISTER_COUNT + 1) * 8, // the flags come last
  // A handler finds a siginfo_t and a ucontext_t at its stack pointer. This is where x0 is.
  SIGNAL_REGISTERS_OFFSET = 128 + 184,
};

enum {
  // How far the code at an entry point, or that of a clone wrapper, is followed.
  START_MAX_BYTES = 128,
  CLONE_MAX_BYTES = 96,
  // A stated row is checked this far to each side, which is as far as the cache keeps it.
  CHECKED_WORDS = 64,
  // No prologue or epilogue is taken to be longer.
  RUN_MAX_WORDS = 32,
};

const char arch_name[] = "aarch64";

// perf, ptrace and signal frames all have x0 to x30, sp and pc, in the order of their DWARF
// numbers.
const uint64_t arch_perf_register_mask = (UINT64_C(1) << ARCH_REGISTER_COUNT) - 1;

void arch_registers_from_perf(struct unwind_registers *registers, const void *values) {
  memcpy(registers->value, values, ARCH_REGISTER_COUNT * sizeof *registers->value);
  registers->pc = registers->value[ARCH_PC];
  registers->known = register_bit(ARCH_REGISTER_COUNT) - 1;
}

bool arch_registers_from_user_regs(struct unwind_registers *registers, const void *data,
                                   size_t size) {
  if (size != USER_REGS_BYTES)
    return false;
  arch_registers_from_perf(registers, data);
  return true;
}

static void row_set_frame(struct row *row, unsigned base, int32_t offset, bool has_saved) {
  row_clear(row);
  row->cfa = rule_register(base, offset);
  for (unsigned number = 0; has_saved && number < ARCH_FP; number++)
    row->registers[number].kind = RULE_UNDEFINED;
}

void arch_frame_pointer_row(struct row *row) {
  row_set_frame(row, ARCH_FP, 16, true);
  row->registers[ARCH_FP] = rule_saved_at(-16);
  row->registers[ARCH_RETURN_ADDRESS] = rule_saved_at(-8);
}

void arch_frameless_row(const struct unwind_registers *registers, const struct stack_copy *stack,
                        struct row *row) {
  (void)registers, (void)stack;
  row_set_frame(row, ARCH_SP, 0, false);
  row->has_loose_cfa = true;
}

// Go saves the link register at the stack pointer. The frame pointer is saved below it, outside the
// frame, and nothing that calls Go code on the same stack needs it.
void arch_go_frame(struct row *row, int32_t size, enum go_frame kind) {
  bool is_injected = kind == GO_FRAME_PREEMPTS || kind == GO_FRAME_PANICS;
  // The signal handler has pushed the link register of the code that it interrupted.
  int32_t pushed = is_injected ? 16 : 0;
  row_set_frame(row, ARCH_SP, size + pushed, size > 0);
  row->is_signal_frame = is_injected;
  if (is_injected) {
    row->return_register = ARCH_PC;
    row->registers[ARCH_PC] = rule_register(ARCH_RETURN_ADDRESS, 0);
    row->registers[ARCH_RETURN_ADDRESS] = rule_saved_at(-pushed);
  }
  if (size > 0)
    row->registers[row->return_register] = rule_saved_at(-size - pushed);
}

static struct instruction a64_instruction(struct code *code, uint64_t address) {
  return arch_decode(code_at(code, address));
}

static bool is_system_call(struct code *code, uint64_t address, unsigned number) {
  return a64_word(code, address) == MOVE_TO_X8(number) &&
         a64_word(code, address + 4) == A64_SYSTEM_CALL;
}

static bool is_padding(struct code *code, uint64_t address) {
  enum operation operation = a64_instruction(code, address).operation;
  return operation == OPERATION_NOP || operation == OPERATION_TRAP ||
         operation == OPERATION_INVALID;
}

// A thread in the kernel is seen after its system call, even one that never returns.
static bool is_in_signal_return(struct code *code, uint64_t pc) {
  return is_system_call(code, pc - 4, CALL_SIGNAL_RETURN) ||
         is_system_call(code, pc, CALL_SIGNAL_RETURN) ||
         (is_system_call(code, pc - 8, CALL_SIGNAL_RETURN) && is_padding(code, pc));
}

static void row_set_signal_frame(struct row *row) {
  for (int32_t number = 0; number < ARCH_REGISTER_COUNT; number++) {
    row->registers[number] = rule_register(ARCH_SP, SIGNAL_REGISTERS_OFFSET + number * 8);
    row->registers[number].is_address = true;
  }
  row->cfa = row->registers[ARCH_SP];
  row->return_register = ARCH_PC;
  row->is_signal_frame = true;
}

// glibc's __startcontext: perhaps a landing pad or a nop; mov x0, x19; cbnz x0; b
// Go's goexit, entered at its second instruction: mov x0, x0; bl; mov x0, x0
// Boost.Context's make_fcontext, after its own return: mov x0, #0; bl _exit
static bool is_coroutine_root(struct code *code, uint64_t pc) {
  enum operation first = a64_instruction(code, pc).operation;
  uint64_t at = first == OPERATION_NOP || a64_word(code, pc) == LANDING_PAD ? pc + 4 : pc;
  if (a64_word(code, at) == MOVE_X0_FROM(19))
    return (a64_word(code, at + 4) & 0xff00001f) == 0xb5000000 &&
           a64_instruction(code, at + 8).operation == OPERATION_JUMP &&
           !instruction_is_call(a64_instruction(code, pc - 4));
  if (a64_word(code, at) == CLEAR_X0)
    return a64_instruction(code, pc - 4).operation == OPERATION_RETURN &&
           a64_word(code, pc - 8) == STORE_X1_AS_LINK &&
           a64_instruction(code, at + 4).operation == OPERATION_CALL;
  return first == OPERATION_CALL && a64_word(code, pc + 4) == MOVE_X0_FROM(0) &&
         a64_word(code, pc - 4) == MOVE_X0_FROM(0);
}

enum return_site arch_return_site(struct code *code, uint64_t pc) {
  struct instruction call = a64_instruction(code, pc - 4);
  if (is_system_call(code, pc, CALL_SIGNAL_RETURN))
    return RETURN_SITE_SIGNAL;
  if (is_coroutine_root(code, pc))
    return RETURN_SITE_ROOT;
  uint64_t start, end;
  elf_file_code_range(code->file, &start, &end);
  if (call.operation == OPERATION_CALL && pc + (uint64_t)call.offset - start < end - start)
    return RETURN_SITE_DIRECT_CALL;
  return call.operation == OPERATION_CALL_INDIRECT ? RETURN_SITE_INDIRECT_CALL : RETURN_SITE_NONE;
}

// Whether `address` is in the straight run of code at the entry point. That of a library may be any
// function, so the run must do as no function does: clear the link register, or call without
// having saved it.
static bool is_process_start(struct code *code, uint64_t address) {
  uint64_t entry = code->file->header.e_entry, at = entry;
  bool is_start = elf_file_is_program(code->file), is_after_call = false;
  if (!entry || address - entry >= START_MAX_BYTES)
    return false;
  while (at - entry < START_MAX_BYTES) {
    struct instruction instruction = a64_instruction(code, at);
    bool is_call = instruction_is_call(instruction);
    if (instruction.operation == OPERATION_STORE && instruction.destination == ARCH_SP)
      break;
    is_start |= is_call || (instruction.operation == OPERATION_CONSTANT &&
                            instruction.destination == ARCH_RETURN_ADDRESS);
    at += 4;
    if (instruction_ends_path(instruction) || instruction.operation == OPERATION_BRANCH ||
        (is_call && is_after_call))
      break;
    is_after_call = is_call;
  }
  return is_start && at > address;
}

// Every clone wrapper has: the system call; a branch that the new thread takes; and soon a return.
// If one's system call returns to `after`, gives the address of that branch, and otherwise 0.
static uint64_t clone_branch(struct code *code, uint64_t after) {
  if (!is_system_call(code, after - 8, CALL_CLONE) && !is_system_call(code, after - 8, CALL_CLONE3))
    return 0;
  bool compares = a64_word(code, after) == COMPARE_X0_WITH_ZERO;
  uint64_t branch = compares ? after + 4 : after;
  bool is_taken_at_zero =
      (a64_word(code, branch) & 0xff00001f) == (compares ? 0x54000000 : 0xb4000000);
  bool returns = a64_instruction(code, branch + 4).operation == OPERATION_RETURN ||
                 a64_instruction(code, branch + 8).operation == OPERATION_RETURN;
  return is_taken_at_zero && returns ? branch : 0;
}

// Before the parent and the new thread part ways.
static bool is_clone_return(struct code *code, uint64_t pc) {
  return clone_branch(code, pc - 4) == pc || clone_branch(code, pc);
}

// The new thread's code ends with the system call that ends the thread.
static bool is_clone_child(struct code *code, uint64_t pc) {
  code_at(code, pc - CLONE_MAX_BYTES - 8);
  for (uint64_t back = 4; back <= CLONE_MAX_BYTES; back += 4) {
    uint64_t branch = clone_branch(code, pc - back);
    if (!branch)
      continue;
    uint64_t at = branch + 4 + (uint64_t)a64_instruction(code, branch).offset;
    if (at <= branch)
      return false;
    for (; at < pc; at += 4)
      if (a64_word(code, at) == A64_SYSTEM_CALL || instruction_ends_path(a64_instruction(code, at)))
        return at + 4 == pc && is_padding(code, pc);
    return at == pc;
  }
  return false;
}

bool arch_deduce_row(struct code *code, uint64_t pc, bool is_return, struct row *row) {
  if (is_clone_child(code, pc) || is_process_start(code, pc - is_return) ||
      (is_return && is_coroutine_root(code, pc))) {
    row_set_root(row);
    return true;
  }
  if (is_in_signal_return(code, pc)) {
    row_set_signal_frame(row);
    return true;
  }
  if (!flow_deduce_row(code, pc, is_return, row))
    return false;
  row->is_clone_return = is_clone_return(code, pc);
  return true;
}

// What an instruction means for a row.
enum mark {
  MARK_PLAIN,
  MARK_MOVES_BASE, // of the CFA
  MARK_RETURN,
  MARK_JUMP,
  MARK_CALL,
  MARK_MISSTATED,
};

// glibc's _dl_runtime_resolve: a landing pad or a nop; stp x8, x9, [sp, #-208]!
static bool is_resolver_start(struct code *code, uint64_t address) {
  uint32_t first = a64_word(code, address);
  return (first == LANDING_PAD || first == A64_NOP) && a64_word(code, address + 4) == 0xa9b327e8;
}

static enum mark mark_at(struct code *code, uint64_t address, unsigned base) {
  bool may_follow_clone = a64_word(code, address - 8) == A64_SYSTEM_CALL ||
                          a64_word(code, address - 4) == A64_SYSTEM_CALL;
  if ((may_follow_clone && is_clone_return(code, address)) || is_resolver_start(code, address))
    return MARK_MISSTATED;
  struct instruction instruction = a64_instruction(code, address);
  if (instruction_is_call(instruction))
    return MARK_CALL;
  if (instruction_ends_path(instruction))
    return instruction.operation == OPERATION_RETURN ? MARK_RETURN : MARK_JUMP;
  return instruction_written(instruction) & register_bit(base) ? MARK_MOVES_BASE : MARK_PLAIN;
}

// A row cannot hold after its base has moved, or claim a frame that the code returns without
// giving up. Rules are always right at a call, since exceptions rely on that.
static bool is_outdated(const uint8_t *marks, size_t count, size_t index, bool has_frame) {
  if (marks[index] == MARK_CALL || marks[index] == MARK_MISSTATED)
    return marks[index] == MARK_MISSTATED;
  size_t first = index, last = index;
  while (first > 0 && index - first < RUN_MAX_WORDS - 1 && marks[first - 1] == MARK_PLAIN)
    first--;
  while (last + 1 < count && last - index < RUN_MAX_WORDS && marks[last] == MARK_PLAIN)
    last++;
  return (first > 0 && marks[first - 1] == MARK_MOVES_BASE) ||
         (has_frame && marks[last] == MARK_RETURN);
}

// LLVM up to version 14 describes a prologue only at its end, and no epilogue at all. glibc's clone
// gives a new thread its parent's rules. Its loader forgets the two words that a PLT has pushed,
// and so has the link register saved outside the frame.
bool arch_row_is_current(struct code *code, uint64_t address, struct row *row) {
  const struct rule *cfa = &row->cfa, *link = &row->registers[ARCH_RETURN_ADDRESS];
  if (link->kind == RULE_CFA && link->offset == 8 && !row->is_signal_frame)
    return false;
  if (cfa->kind != RULE_REGISTER || cfa->is_address ||
      (cfa->base != ARCH_SP && cfa->base != ARCH_FP) || row->start % 4 || row->start > address ||
      address >= row->end || row->registers[row->return_register].kind == RULE_UNDEFINED)
    return true;
  uint8_t marks[2 * (CHECKED_WORDS + RUN_MAX_WORDS)] = {0};
  size_t index = MIN((address - row->start) / 4, sizeof marks / 2), count = 0;
  uint64_t start = address / 4 * 4 - index * 4;
  for (; count < index + sizeof marks / 2 && count * 4 < row->end - start; count++)
    marks[count] = (uint8_t)mark_at(code, start + count * 4, cfa->base);
  *code->work += count;
  bool has_frame = cfa->base == ARCH_FP || cfa->offset > 0;
  bool is_wrong = is_outdated(marks, count, index, has_frame);
  size_t first = index, end = index + 1;
  while (first > 0 && index - first < CHECKED_WORDS &&
         is_outdated(marks, count, first - 1, has_frame) == is_wrong)
    first--;
  while (end < count && end - index < CHECKED_WORDS &&
         is_outdated(marks, count, end, has_frame) == is_wrong)
    end++;
  row->start = start + first * 4;
  row->end = MIN(row->end, start + end * 4);
  return !is_wrong;
}
