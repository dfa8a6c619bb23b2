// A module's machine code, and what each architecture can learn from it where there are no rules.
#pragma once

#include "elf/elf_file.h"
#include "unwind/row.h"

struct code {
  const struct elf_file *file;
  struct block_cache *blocks;
  size_t *work; // as in struct cfi_reader
  uint64_t window_start;
  size_t window_size;
  uint8_t window[256];
};

enum {
  CODE_PEEK_BYTES = 32
};

// At least CODE_PEEK_BYTES from `address`, unless the segment ends first. The next call may
// overwrite them.
struct cursor code_at(struct code *code, uint64_t address);

// Whether these bytes are at `address`.
bool code_matches(struct code *code, uint64_t address, const void *bytes, size_t size);

// The row for a thread that will go on at `pc`, in code that has no rules. It is a deduction: check
// the return address that it leads to. `row` comes empty, with a range of that one address.
bool arch_deduce_row(struct code *code, uint64_t pc, bool is_return, struct row *row);

// Whether the row that a module states for `address` has kept up with the code. Narrows the row's
// range to addresses that have the same answer.
bool arch_row_is_current(struct code *code, uint64_t address, struct row *row);

// What makes an address fit to be returned to.
enum return_site {
  RETURN_SITE_NONE,
  RETURN_SITE_DIRECT_CALL,
  RETURN_SITE_INDIRECT_CALL,
  RETURN_SITE_SIGNAL, // the code that ends a signal handler
  RETURN_SITE_ROOT,   // the code that a coroutine's first function returns to
};

enum return_site arch_return_site(struct code *code, uint64_t pc);

enum go_frame {
  GO_FRAME_PLAIN,
  // A signal handler makes it look as if the interrupted instruction had called these two.
  GO_FRAME_PREEMPTS,
  GO_FRAME_PANICS,
};

// The row of a Go function that has claimed `size` bytes of stack.
void arch_go_frame(struct row *row, int32_t size, enum go_frame kind);

// The row of a function that keeps a frame pointer, once it has set it up.
void arch_frame_pointer_row(struct row *row);

// The row of a function that has not yet set up a frame, or has none, judging by the registers and
// the stack alone. Most often the return address that it gives is no such thing.
void arch_frameless_row(const struct unwind_registers *registers, const struct stack_copy *stack,
                        struct row *row);
