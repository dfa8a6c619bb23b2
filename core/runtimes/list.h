// The runtimes that the agent knows, and the search for one in a module.
#pragma once

#include "runtimes/runtime.h"

// NULL for RUNTIME_NONE.
const struct runtime *runtime_of_kind(enum runtime_kind kind);

// Whether a file is worth searching, by its path: it is a program, or named like a runtime's
// library.
bool runtime_may_be_in(const char *path);

// An executable mapping of a file.
struct runtime_mapping {
  uint32_t tid; // of any thread of its process
  uint64_t start, size, offset;
  char name[256]; // without its folder
};

// May block. Leaves the kind RUNTIME_NONE if the file holds no runtime, and the build zeroed if the
// mapping is not of its code. One that has started is
// attached to as well.
void runtime_recognize(const struct elf_file *elf, const struct runtime_mapping *mapping,
                       struct runtime_build *build);
