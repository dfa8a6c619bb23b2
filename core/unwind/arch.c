// The part of arch.h that needs only the numbers of the registers.
#include "unwind/row.h"

void arch_registers_from_sp_pc(struct unwind_registers *registers, uint64_t sp, uint64_t pc) {
  *registers = (struct unwind_registers){
      .pc = pc,
      .known = register_bit(ARCH_SP) | register_bit(ARCH_PC),
      .value = {[ARCH_SP] = sp, [ARCH_PC] = pc},
  };
}

uint64_t arch_stack_pointer(const struct unwind_registers *registers) {
  return registers->value[ARCH_SP];
}
