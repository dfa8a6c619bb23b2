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
