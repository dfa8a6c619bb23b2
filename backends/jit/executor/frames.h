// The EH frames that are registered with the C++ unwinder.
#pragma once

#include "backends/jit/executor/blocks.h"
#include "backends/jit/executor/eh_frame.h"
#include "backends/jit/executor/state.h"

struct registration {
  struct list link;
  uint64_t address, size;
  uint64_t code_start, code_end; // around all its functions
  struct eh_frame section;
};

int frames_register(uint64_t address, uint64_t size, struct error *error);
// Deregisters those that lie in the block.
void frames_forget(const struct block *block);
