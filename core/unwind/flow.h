// Deduces a frame's layout by following every path through a function's code.
#pragma once

#include "unwind/path.h"

// Follows the code from `pc` to a return, or from its function's start to `pc`.
bool flow_deduce_row(struct code *code, uint64_t pc, bool is_return, struct row *row);

// How far the frame pointer is above the stack pointer at `pc`, in the function that spans
// [start, end). False unless that is the same on every path.
bool flow_deduce_frame_size(struct code *code, uint64_t start, uint64_t end, uint64_t pc,
                            uint32_t *size);

// The row, counted from the stack pointer, that the function at `start` has at its first call.
bool flow_deduce_calling_row(struct code *code, uint64_t start, struct row *row);

// What each architecture concludes from a path.

// How well the end of a path shows the way out of the function.
enum confidence {
  CONFIDENCE_NONE,
  CONFIDENCE_WEAK,
  CONFIDENCE_STRONG,
};

// `exit` is the return or indirect jump at the path's pc.
enum confidence arch_row_from_exit(struct code *code, const struct path *path,
                                   struct instruction exit, struct row *row);

// `path` began at the function's first instruction.
bool arch_row_from_entry(const struct path *path, struct row *row);

enum conduct {
  CONDUCT_NEUTRAL,
  CONDUCT_RIGHT, // as only code that was entered at a function's start would be
  CONDUCT_WRONG,
};

// Whether `next` keeps to the ABI, if the path began at a function's start.
enum conduct arch_conduct(const struct path *path, struct instruction next);

bool arch_is_system_call(struct code *code, uint64_t address);
