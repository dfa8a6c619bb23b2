// The registers of x86-64.
#include "unwind/row.h"

#include <asm/perf_regs.h>
#include <sys/user.h>

const char arch_name[] = "x86_64";

// Hand-written code keeps its CFA in any register, so all sixteen are needed.
const uint64_t arch_perf_register_mask =
    ((1U << (PERF_REG_X86_IP + 1)) - 1) | 0xffU << PERF_REG_X86_R8;

// rbx, rbp and r12 to r15.
const uint64_t arch_preserved_registers = 1U << 3 | 1U << ARCH_FP | 0xfU << 12;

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

void arch_registers_from_sp_pc(struct unwind_registers *registers, uint64_t sp, uint64_t pc) {
  *registers = (struct unwind_registers){
      .pc = pc,
      .known = register_bit(ARCH_SP) | register_bit(ARCH_RETURN_ADDRESS),
      .value = {[ARCH_SP] = sp, [ARCH_RETURN_ADDRESS] = pc},
  };
}

uint64_t arch_stack_pointer(const struct unwind_registers *registers) {
  return registers->value[ARCH_SP];
}
