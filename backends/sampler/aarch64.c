#include "backends/sampler/arch.h"

const unsigned arch_argument_registers[SYSTEM_CALL_ARGUMENTS] = {0, 1, 2, 3, 4, 5};
