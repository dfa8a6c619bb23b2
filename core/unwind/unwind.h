// The stack walk: from a thread's registers and a copy of the top of its stack to a list of
// (module, address) frames, and a verdict that tells a whole stack from a cut one.
#pragma once

#include "elf/elf_file.h"
#include "unwind/arch.h"
#include "unwind/stack.h"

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

struct unwind_frame {
  void *module; // NULL if the innermost address is in no mapping, or for callers that are not known
  // The module's own address. In a caller it is the return address minus one, which lies inside
  // the call instruction, so that naming needs no adjustment.
  uint64_t address;
  // The stack and frame pointers while the frame's own code runs; 0 if unknown. Its variables lie
  // from its `sp` up to that of its caller.
  uint64_t sp, fp;
};

enum runtime_step {
  RUNTIME_STEP_DECLINED, // not the runtime's frame: the unwinder's own guesses apply
  RUNTIME_STEP_DONE,     // the registers are now the caller's, with a return address for a pc
  RUNTIME_STEP_CUT,      // the caller lies beyond the copy
  RUNTIME_STEP_FAILED,   // the runtime's frame, whose caller cannot be told
  RUNTIME_STEP_AGAIN,    // ends the walk with UNWIND_AGAIN
  RUNTIME_STEP_WAIT,     // ends the walk with UNWIND_WAIT
};

// A frame for a runtime to step over.
struct runtime_cursor {
  const struct unwind_region *region;
  const struct stack_copy *stack;
  size_t index;   // among the walk's frames; a walk may start again from 0
  bool is_return; // the pc is a return address, and not an interrupted instruction
  // A step sets `pc`, the stack pointer, and any other register that it knows, and clears the
  // bits of the rest in `known`. The stack pointer must not move inward.
  struct unwind_registers registers;
  bool has_loose_sp; // set by a step if the true stack pointer may be higher
};

struct unwind_input {
  struct unwind_registers registers;
  const uint8_t *stack; // a copy that begins at the stack pointer; any alignment
  size_t stack_size;
  // The mapping that holds `address`, or NULL. It stays valid throughout the walk.
  const struct unwind_region *(*find_region)(void *context, uint64_t address);
  void *context;

  // The rest is optional.
  const struct unwind_piece *pieces; // more of this stack or of others, in any order
  size_t piece_count;
  // The kernel's frame-pointer chain: the pc, then 64-bit return addresses; any alignment.
  const uint8_t *chain;
  size_t chain_depth;
  // Asked first about each frame for which no file states a rule, as in JIT code.
  enum runtime_step (*step_runtime)(void *context, struct runtime_cursor *cursor);
};

enum unwind_end {
  UNWIND_WHOLE,      // reached the entry point of a thread or a coroutine
  UNWIND_STACK_CUT,  // the next frame lies beyond the copy
  UNWIND_NO_RULE,    // no rule, and no frame pointer that can be trusted
  UNWIND_BAD_RULE,   // the module's rules are malformed or unreadable
  UNWIND_NO_MAPPING, // an address is in no known mapping
  UNWIND_TOO_DEEP,   // more frames than `capacity`
  // The walk needs long work, such as an index for a module that has none, and a slice of it was
  // done. The frames are not valid: give the loop a turn, then walk the same input again.
  UNWIND_AGAIN,
  // Something that the walk needs has been asked for. The frames so far are valid: walk the same
  // input again once it has come.
  UNWIND_WAIT,
};

// Caches that all walks share. Their size is fixed, and their memory is touched only as used.
struct unwinder;

struct unwinder *unwinder_new(void);
void unwinder_free(struct unwinder *unwinder);

// Writes the frames, innermost first, and sets `*count`.
enum unwind_end unwinder_walk(struct unwinder *unwinder, const struct unwind_input *input,
                              struct unwind_frame *frames, size_t capacity, size_t *count);
