#include "backends/sampler/arch.h"

// rdi, rsi, rdx, r10, r8, r9
const unsigned arch_argument_registers[SYSTEM_CALL_ARGUMENTS] = {5, 4, 1, 10, 8, 9};
