// The registers and frames of x86-64, and the pieces of its C libraries that have no rules.
#include "unwind/flow.h"

#include <asm/perf_regs.h>
#include <sys/ucontext.h>
#include <sys/user.h>

enum {
  // How far the code at an entry point is followed.
  START_MAX_BYTES = 128
};

const char arch_name[] = "x86_64";

// Hand-written code keeps its CFA in any register, so all sixteen are needed.
const uint64_t arch_perf_register_mask =
    ((1U << (PERF_REG_X86_IP + 1)) - 1) | 0xffU << PERF_REG_X86_R8;

void arch_registers_from_perf(struct unwind_registers *registers, const void *values) {
  // The DWARF numbers of ax, bx, cx, dx, si, di, bp, sp and ip, which r8 to r15 follow.
  static const uint8_t numbers[] = {0, 3, 2, 1, 4, 5, 6, 7, 16};
  const uint8_t *bytes = values;
#pragma GCC unroll 9
  for (size_t i = 0; i < sizeof numbers; i++)
    memcpy(&registers->value[numbers[i]], bytes + i * 8, 8);
  memcpy(&registers->value[8], bytes + sizeof numbers * 8, 8 * 8);
  registers->pc = registers->value[ARCH_RETURN_ADDRESS];
  registers->known = register_bit(ARCH_REGISTER_COUNT) - 1;
}

bool arch_registers_from_user_regs(struct unwind_registers *registers, const void *data,
                                   size_t size) {
  struct user_regs_struct user;
  if (size != sizeof user)
    return false;
  memcpy(&user, data, sizeof user);
  *registers = (struct unwind_registers){
      .pc = user.rip,
      .known = register_bit(ARCH_REGISTER_COUNT) - 1,
      .value = {user.rax, user.rdx, user.rcx, user.rbx, user.rsi, user.rdi, user.rbp, user.rsp,
                user.r8, user.r9, user.r10, user.r11, user.r12, user.r13, user.r14, user.r15,
                user.rip},
  };
  return true;
}

static void row_set_frame(struct row *row, unsigned base, int32_t offset, bool has_saved_fp) {
  row_clear(row);
  row->cfa = rule_register(base, offset);
  row->registers[ARCH_RETURN_ADDRESS] = rule_saved_at(-8);
  for (unsigned number = 0; has_saved_fp && number < GENERAL_REGISTER_COUNT; number++)
    if (number != ARCH_SP)
      row->registers[number].kind = RULE_UNDEFINED;
  if (has_saved_fp)
    row->registers[ARCH_FP] = rule_saved_at(-16);
}

void arch_frame_pointer_row(struct row *row) {
  row_set_frame(row, ARCH_FP, 16, true);
}

void arch_frameless_row(const struct unwind_registers *registers, const struct stack_copy *stack,
                        struct row *row) {
  uint64_t top = 0;
  bool has_pushed_fp = stack_read(stack, registers->value[ARCH_SP], 8, &top) &&
                       (registers->known & register_bit(ARCH_FP)) &&
                       top == registers->value[ARCH_FP];
  row_set_frame(row, ARCH_SP, has_pushed_fp ? 16 : 8, false);
}

void arch_go_frame(struct row *row, int32_t size, enum go_frame kind) {
  row_set_frame(row, ARCH_SP, size + 8, size > 0);
  row->is_signal_frame = kind == GO_FRAME_PREEMPTS;
}

#define CODE_IS(code, address, text) code_matches(code, address, text, sizeof(text) - 1)

// mov $SYS_rt_sigreturn, %rax (or %eax); syscall
static bool is_signal_return(struct code *code, uint64_t pc) {
  return CODE_IS(code, pc, "\x48\xc7\xc0\x0f\0\0\0\x0f\x05") ||
         CODE_IS(code, pc, "\xb8\x0f\0\0\0\x0f\x05");
}

// A thread in the kernel is seen after its system call, even one that never returns.
static bool is_in_signal_return(struct code *code, uint64_t pc) {
  enum operation next = arch_decode(code_at(code, pc)).operation;
  uint64_t call = next == OPERATION_NOP || next == OPERATION_TRAP ? pc - 2 : pc;
  return is_signal_return(code, pc) ||
         (CODE_IS(code, call, "\x0f\x05") &&
          (is_signal_return(code, call - 5) || is_signal_return(code, call - 7)));
}

// The kernel leaves a ucontext_t at the stack pointer.
static void row_set_signal_frame(struct row *row) {
  static const uint8_t slots[ARCH_REGISTER_COUNT] = {
      REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8,
      REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP};
  for (unsigned number = 0; number < ARCH_REGISTER_COUNT; number++) {
    row->registers[number] =
        rule_register(ARCH_SP, (int32_t)offsetof(ucontext_t, uc_mcontext) + slots[number] * 8);
    row->registers[number].is_address = true;
  }
  row->cfa = row->registers[ARCH_SP];
  row->is_signal_frame = true;
}

// glibc's __start_context: mov %rbx, %rsp; mov (%rsp), %rdi; test %rdi, %rdi
// Go's goexit, entered at its second instruction: nop; call; nop; int3
// Boost.Context's make_fcontext: perhaps endbr64; xor %rdi, %rdi; call _exit; hlt
static bool is_coroutine_root(struct code *code, uint64_t pc) {
  uint64_t body = CODE_IS(code, pc, "\xf3\x0f\x1e\xfa") ? pc + 4 : pc;
  return (CODE_IS(code, body, "\x48\x31\xff\xe8") && CODE_IS(code, body + 8, "\xf4")) ||
         CODE_IS(code, pc, "\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff") ||
         (CODE_IS(code, pc - 2, "\xcc\x90\xe8") && CODE_IS(code, pc + 5, "\x90\xcc"));
}

enum return_site arch_return_site(struct code *code, uint64_t pc) {
  code_at(code, pc - 8);
  if (is_signal_return(code, pc))
    return RETURN_SITE_SIGNAL;
  if (is_coroutine_root(code, pc))
    return RETURN_SITE_ROOT;
  enum return_site site = RETURN_SITE_NONE;
  uint64_t start, end;
  elf_file_code_range(code->file, &start, &end);
  for (uint8_t length = 2; length <= 7; length++) {
    struct instruction call = arch_decode(code_at(code, pc - length));
    if (call.length != length)
      continue;
    if (call.operation == OPERATION_CALL && pc + (uint64_t)call.offset - start < end - start)
      return RETURN_SITE_DIRECT_CALL;
    if (call.operation == OPERATION_CALL_INDIRECT)
      site = RETURN_SITE_INDIRECT_CALL;
  }
  return site;
}

// Whether `address` is in the straight run of code at the entry point. That of a library may be any
// function, so the run must copy the stack pointer as no function does: before claiming any stack.
static bool is_process_start(struct code *code, uint64_t address) {
  uint64_t entry = code->file->header.e_entry, at = entry, callee = 0;
  bool is_start = elf_file_is_program(code->file), has_called = false;
  if (!entry || address - entry >= START_MAX_BYTES)
    return false;
  while (at - entry < START_MAX_BYTES && !(is_start && at > address)) {
    struct instruction instruction = arch_decode(code_at(code, at));
    enum operation operation = instruction.operation;
    bool claims_stack = operation == OPERATION_PUSH ||
                        (operation == OPERATION_MOVE && instruction.destination == ARCH_SP &&
                         instruction.offset < 0);
    if (at == callee || (claims_stack && (has_called || !is_start)) ||
        (has_called && operation == OPERATION_NOP))
      break;
    is_start |= operation == OPERATION_MOVE && instruction.source == ARCH_SP && !instruction.offset;
    has_called |= instruction_is_call(instruction);
    at += instruction.length;
    if (operation == OPERATION_CALL)
      callee = at + (uint64_t)instruction.offset;
    if (instruction_ends_path(instruction) || operation == OPERATION_BRANCH)
      break;
  }
  return is_start && at > address;
}

enum clone_part {
  CLONE_NONE,
  CLONE_BOTH, // before the parent and the new thread part ways
  CLONE_CHILD,
};

// Every clone wrapper has: syscall; test the result; branch; and in the new thread, xor %ebp, %ebp.
static enum clone_part clone_part_at(struct code *code, uint64_t pc) {
  code_at(code, pc - CODE_PEEK_BYTES);
  for (uint64_t back = 2; back <= CODE_PEEK_BYTES; back++) {
    uint64_t at = pc - back + 2;
    if (!CODE_IS(code, at - 2, "\x0f\x05\x85\xc0") &&
        !CODE_IS(code, at - 2, "\x0f\x05\x48\x85\xc0"))
      continue;
    uint64_t parent_end = UINT64_MAX, child = 0;
    for (unsigned count = 0; count < 16; count++) {
      if (!child && CODE_IS(code, at, "\x31\xed"))
        child = at;
      struct instruction instruction = arch_decode(code_at(code, at));
      if (child && pc < child)
        return pc < parent_end ? CLONE_BOTH : CLONE_NONE;
      if (child && pc == at)
        return CLONE_CHILD;
      if (child ? instruction_ends_path(instruction) : count == 4)
        break;
      if (instruction.operation == OPERATION_RETURN)
        parent_end = at;
      else if (!child && count > 0 && instruction.operation != OPERATION_BRANCH)
        break;
      at += instruction.length;
    }
  }
  return CLONE_NONE;
}

bool arch_row_is_current(struct code *code, uint64_t address, struct row *row) {
  (void)code, (void)address, (void)row;
  return true;
}

bool arch_deduce_row(struct code *code, uint64_t pc, bool is_return, struct row *row) {
  enum clone_part clone = clone_part_at(code, pc);
  if (is_in_signal_return(code, pc)) {
    row_set_signal_frame(row);
    return true;
  }
  if (clone == CLONE_CHILD || is_coroutine_root(code, pc) ||
      is_process_start(code, pc - is_return)) {
    row_set_root(row);
    return true;
  }
  if (!flow_deduce_row(code, pc, is_return, row))
    return false;
  row->is_clone_return = clone == CLONE_BOTH;
  return true;
}
