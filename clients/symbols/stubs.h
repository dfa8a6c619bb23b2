// Code with no symbol that takes its name from a jump: PLT stubs, from where they lead, and the
// vDSO's inner functions, from the exported ones that lead to them. For x86-64 and AArch64.
#pragma once

#include "symbols/symbol_table.h"

// Where a stub leads: to a dynamic symbol, or else to whatever the resolver at an address picks.
struct stub_target {
  uint32_t symbol;
  uint64_t resolver;
};

// Zeroed is empty.
struct stubs {
  struct range_index plt; // values index `targets`
  struct stub_target *targets;
  size_t target_count, target_capacity;
  struct range_index jump_targets; // values are numbers of dynamic symbols
};

bool stubs_is_plt(const struct elf_image *image, uint64_t address);
void stubs_load_plt(struct stubs *stubs, struct elf_image *image);
void stubs_load_jumps(struct stubs *stubs, struct elf_image *image,
                      const struct symbol_table *dynamic);
void stubs_free(struct stubs *stubs);

bool stubs_find_plt(struct stubs *stubs, uint64_t address, struct stub_target *target);
// The dynamic symbol that is only a jump to `start`, or 0.
uint32_t stubs_find_jump(struct stubs *stubs, uint64_t start);
