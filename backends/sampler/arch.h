// What the sampler needs to know about the CPU. One file per architecture implements it.
#pragma once

enum {
  SYSTEM_CALL_ARGUMENTS = 6
};

// The DWARF numbers of the registers that hold a system call's arguments.
extern const unsigned arch_argument_registers[SYSTEM_CALL_ARGUMENTS];
