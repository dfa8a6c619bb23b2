// What the unwinder needs to know about the CPU. One file per architecture implements it.
#pragma once

#include "base/macros.h"

enum {
  UNWIND_REGISTER_COUNT = 33
};

// Indexed by DWARF register number. Bit N of `known` says that `value[N]` is set.
struct unwind_registers {
  uint64_t pc;
  uint64_t known;
  uint64_t value[UNWIND_REGISTER_COUNT];
};

// "x86_64" or "aarch64".
extern const char arch_name[];

// The registers to ask perf for, as perf_event_attr.sample_regs_user.
extern const uint64_t arch_perf_register_mask;

// `values` holds one 64-bit word for each bit of that mask.
void arch_registers_from_perf(struct unwind_registers *registers, const void *values);

uint64_t arch_stack_pointer(const struct unwind_registers *registers);

// `data` is what PTRACE_GETREGSET gives for NT_PRSTATUS. False if `size` is not that of this
// architecture's registers, as with a 32-bit thread.
bool arch_registers_from_user_regs(struct unwind_registers *registers, const void *data,
                                   size_t size);

// For a blocked thread, of which /proc tells no more than this.
void arch_registers_from_sp_pc(struct unwind_registers *registers, uint64_t sp, uint64_t pc);

// DWARF register numbers, and the EM_ value of the files that run here. ARCH_RETURN_ADDRESS is the
// column of the rules that gives the caller's pc. UNWIND_FOR_AARCH64 lets any machine fuzz that
// architecture's code.
#if defined(__x86_64__) && !defined(UNWIND_FOR_AARCH64)
enum {
  ARCH_RESULT = 0,
  ARCH_FP = 6,
  ARCH_SP = 7,
  ARCH_RETURN_ADDRESS = 16,
  ARCH_PC = 16,
  ARCH_REGISTER_COUNT = 17,
  ARCH_ELF_MACHINE = 62,
  ARCH_RED_ZONE_BYTES = 128, // below the stack pointer, and free for a function to use
  ARCH_HAS_LINK_REGISTER = false,
  ARCH_INSTRUCTION_ALIGNMENT = 1,
  ARCH_DIRECT_CALL_BYTES = 5,
};

static inline uint64_t arch_code_address(uint64_t return_address) {
  return return_address;
}
#elif defined(__aarch64__) || defined(UNWIND_FOR_AARCH64)
enum {
  ARCH_RESULT = 0,
  ARCH_FP = 29,
  ARCH_RETURN_ADDRESS = 30,
  ARCH_SP = 31,
  ARCH_PC = 32,
  ARCH_REGISTER_COUNT = 33,
  ARCH_ELF_MACHINE = 183,
  ARCH_RED_ZONE_BYTES = 0,
  ARCH_HAS_LINK_REGISTER = true, // a call leaves its return address in a register
  ARCH_INSTRUCTION_ALIGNMENT = 4,
  ARCH_DIRECT_CALL_BYTES = 4,
};

// Without the bits of pointer authentication. Only the CPU knows how many there are, and one that
// has none takes xpaclri for a hint.
static inline uint64_t arch_code_address(uint64_t return_address) {
#ifdef __aarch64__
  register uint64_t link __asm__("x30") = return_address;
  __asm__("hint #7" : "+r"(link));
  return link;
#else
  return return_address & UINT64_MAX >> 16;
#endif
}
#else
#error "sonde cannot unwind stacks on this architecture"
#endif

// The registers that a call leaves as they were, as a mask like `known`. A link register is among
// them: a function must return with the value that it was entered with.
static const uint64_t arch_preserved_registers =
    ARCH_HAS_LINK_REGISTER ? UINT64_C(0xfff) << 19           // x19 to x30
                           : 1U << 3 | 1U << 6 | 0xfU << 12; // rbx, rbp and r12 to r15
