// V8, as in Node: its frames are on the stack and keep a frame pointer, so the sample's copy is
// enough. Closures move too often to be read later, so a frame is known by its code or its
// bytecode.
#pragma once

#include "runtimes/answer.h"
#include "runtimes/machine.h"

enum {
  V8_SYMBOL_MAJOR,
  V8_SYMBOL_MINOR,
  V8_SYMBOL_BYTECODE_SIZES, // optional
};

// What the file's own constants say.
enum v8_constant {
  V8_SMALL_INTEGER_SHIFT,
  V8_TYPE_FUNCTION_INFO,
  V8_TYPE_SCOPE,
  V8_TYPE_SCRIPT,
  V8_TYPE_BYTECODE,
  V8_TYPE_CODE,
  V8_TYPE_INTERPRETER_DATA,
  V8_INFO_LENGTH,
  V8_BYTECODE_DATA,
  V8_FRAME_WASM,
  V8_CONSTANT_COUNT,
};

// What they leave out.
struct v8_offsets {
  uint8_t major, minor;
  uint8_t closure_info, bytecode_positions;
  uint8_t code_deoptimization, code_positions, code_size;
  uint8_t code_stream;  // then where its instructions start; 0 where they are in Code itself
  uint8_t instructions; // in Code itself; 0 where they are apart from it
  uint8_t literals, function_info, inlinings; // as indexes into the deoptimization data
  bool has_position_first;                    // in a scope, before its variables
  uint8_t script_offset_mode; // DEOPT_SCRIPT_OFFSET, a kind of relocation; 0 before Maglev
};

struct v8_layout {
  uint32_t constants[V8_CONSTANT_COUNT];
  struct v8_offsets at;
};

static inline const struct v8_layout *v8_layout_of(const struct runtime_build *build) {
  return (const void *)build->layout;
}

// A pointer to an object has its lowest bit set. A small integer is in the upper half of a word.
static inline bool v8_is_object(uint64_t value) {
  return (value & 7) == 1 && value > UINT16_MAX && !(value >> 56);
}

static inline bool v8_is_integer(uint64_t value) {
  return !(uint32_t)value;
}

enum {
  // Of a pc, with V8_IS_* for a cookie: a v8_code and, in optimized
  // code, the functions there.
  V8_QUESTION_CODE = RUNTIME_QUESTION_FIRST,
  // Of bytecode, with hints that may lead to its function: that, and a table of lines.
  V8_QUESTION_BYTECODE,
  // Of a frame's bytecode, with its closure for a hint: has an answer if the one is the other's.
  // The cookie is the frame's pc.
  V8_QUESTION_INTERPRETER,
};

enum {
  V8_IS_RETURN = 1,
  V8_IS_IN_HEAP = 2, // and not a builtin
};

struct v8_code {
  uint64_t bytecode;        // if it is baseline code
  int32_t bytecode_offset;  // and where in that; negative if unknown
  struct machine_rule rule; // unless the frame pointer is its own
  bool is_return_site;
};

// The rest runs in a helper.

enum {
  V8_ARRAY_LENGTH = 8,
  V8_ARRAY_DATA = 16,
};

struct v8_position {
  int64_t offset;   // in the script; negative if unknown
  int64_t inlining; // negative in the outermost function
};

// A field of an object, or 0.
uint64_t v8_field(uint64_t object, uint64_t offset);
// The greatest number for what is no object.
uint32_t v8_type_of(uint64_t object);
// A copy of an array of bytes, to be freed. NULL, with a size of 0, if it is none.
uint8_t *v8_read_bytes(uint64_t array, size_t *size);
// Copies `count` characters from `first` on, as 16 bits each.
bool v8_read_characters(uint64_t string, uint32_t first, uint32_t count, uint16_t *out);
// 0 for what is no string.
uint32_t v8_string_length(uint64_t string);
// The line of a position in a function's script, or 0.
uint32_t v8_line_of(const struct v8_layout *layout, uint64_t info, int64_t position);
// `position` is negative for the function's start.
bool v8_add_function(const struct v8_layout *layout, uint64_t info, int64_t position,
                     struct runtime_answer *answer);
// `header` is that of the object which holds the `size` bytes of instructions at `start`.
struct v8_position v8_maglev_position(const struct v8_layout *layout, uint64_t header,
                                      uint64_t start, uint32_t size, uint64_t pc);

bool v8_answer(const struct runtime_build *build, const struct runtime_question *question,
               struct runtime_answer *answer);
