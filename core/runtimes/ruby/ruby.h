// Ruby: its frames are in the heap, and are read at the instant of the sample.
#pragma once

#include "runtimes/answer.h"
#include "runtimes/memory.h"

#include "runtimes/ruby/capture.h"

enum {
  RB_SYMBOL_ID_NAME,
  RB_SYMBOL_VERSION,
};

enum {
  // Of a frame's object, with its method entry and flags for hints: its function and, for Ruby
  // code, a table of lines.
  RB_QUESTION_FUNCTION = RUNTIME_QUESTION_FIRST
};

struct ruby_layout {
  uint64_t data_start, data_end; // the module's variables
  uint64_t frame_index;          // its .eh_frame_hdr
  // These are found once it has started.
  uint64_t names;                // the variable that holds the names of all symbols
  uint64_t loop_start, loop_end; // the interpreter's
};

static inline const struct ruby_layout *ruby_layout_of(const struct runtime_build *build) {
  return (const void *)build->layout;
}

// These run in a helper.
void ruby_recognize(const struct runtime_file *file, struct runtime_build *build);
bool ruby_attach(struct runtime_build *build);
// `names` is the array in the variable of that name.
bool ruby_read_name(const uint16_t *at, uint64_t names, uint64_t id, char *out, size_t out_size);
bool ruby_answer(const struct runtime_build *build, const struct runtime_question *question,
                 struct runtime_answer *answer);
