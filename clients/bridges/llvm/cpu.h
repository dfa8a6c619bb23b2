// The CPUs that an agent can have. The client's own has no say in what is linked.
#pragma once

#include "base/macros.h"

struct cpu {
  const char *name;
  const char *triple_start;
  uint16_t elf_machine;
  uint8_t return_register; // as EH frames number it
  unsigned first_llvm;     // of those that the bridge serves, the oldest that can link for it
};

// Each returns NULL for a CPU that is not known.
const struct cpu *cpu_of_triple(const char *triple);
const struct cpu *cpu_of_machine(uint16_t elf_machine);
// By the first entry of an .eh_frame section.
const struct cpu *cpu_of_frames(const uint8_t *frames, size_t size);
