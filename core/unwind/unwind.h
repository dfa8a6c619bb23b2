// The stack walk: from a thread's registers and a copy of the top of its stack to a list of
// (module, address) frames, and a verdict that tells a whole stack from a cut one.
#pragma once

#include "elf/elf_file.h"
#include "unwind/arch.h"

// The unwind rules of one module, found lazily.
struct unwind_table;

// Borrows both files. `debug_file`, the separate debug file, may be NULL. NULL when out of memory.
struct unwind_table *unwind_table_new(const struct elf_file *file,
                                      const struct elf_file *debug_file);
void unwind_table_free(struct unwind_table *table);

// An executable mapping.
struct unwind_region {
  uint64_t start, end;
  uint64_t bias;              // an address in memory minus this is the module's own address
  struct unwind_table *table; // NULL for JIT code, and for a file that cannot be read
  void *module;               // the caller's; copied into each frame
  bool is_jit;                // anonymous code, which is crossed by frame pointer
};

struct unwind_input {
  struct unwind_registers registers;
  const uint8_t *stack; // a copy that begins at the stack pointer; any alignment
  size_t stack_size;
  // The mapping that holds `address`, or NULL. It stays valid throughout the walk.
  const struct unwind_region *(*find_region)(void *context, uint64_t address);
  void *context;
};

struct unwind_frame {
  void *module; // NULL if the innermost address is in no mapping, or for callers that are not known
  // The module's own address. In a caller it is the return address minus one, which lies inside
  // the call instruction, so that naming needs no adjustment.
  uint64_t address;
};

enum unwind_end {
  UNWIND_WHOLE,      // reached the thread's root
  UNWIND_STACK_CUT,  // the next frame lies beyond the copy
  UNWIND_NO_RULE,    // no rule, and no frame pointer that can be trusted
  UNWIND_BAD_RULE,   // the module's rules are malformed or unreadable
  UNWIND_NO_MAPPING, // an address is in no known mapping
  UNWIND_TOO_DEEP,   // more frames than `capacity`
  // The walk needs long work, such as an index for a module that has none, and a slice of it was
  // done. The frames are not valid: give the loop a turn, then walk the same input again.
  UNWIND_AGAIN,
};

// Caches that all walks share. Their size is fixed, and their memory is touched only as used.
struct unwinder;

struct unwinder *unwinder_new(void);
void unwinder_free(struct unwinder *unwinder);

// Writes the frames, innermost first, and sets `*count`.
enum unwind_end unwinder_walk(struct unwinder *unwinder, const struct unwind_input *input,
                              struct unwind_frame *frames, size_t capacity, size_t *count);
