// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What a capture step is told, what it keeps, and what it writes. These types are shared with BPF,
// so they hold no pointers and need no C library.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Limit: a runtime's frames, and pieces of their names, read for one sample. Past it: the stack is
// marked `[truncated]`.
#define LIMIT_RUNTIME_ENTRIES 2048U
// Limit: objects visited to find a thread and its frames. Past it: the stack is marked
// `[truncated]`, or has only native frames.
#define LIMIT_RUNTIME_STEPS 8192U
// Limit: a runtime's name for a function or a file. Past it: cut.
#define LIMIT_RUNTIME_NAME_BYTES 1000U

enum {
  RUNTIME_ENTRIES = LIMIT_RUNTIME_ENTRIES,
  RUNTIME_STEPS = LIMIT_RUNTIME_STEPS,
};

enum runtime_kind {
  RUNTIME_NONE,
  RUNTIME_PYTHON,
  RUNTIME_HOTSPOT,
  RUNTIME_V8,
  RUNTIME_RUBY,
  RUNTIME_PHP,
  RUNTIME_KIND_COUNT,
};

// Where one process keeps its frames.
struct runtime_plan {
  uint32_t kind;
  uint32_t serial; // tells it from that of the program which the process ran before
  uint64_t root;   // the address at which the search for a thread starts
  uint64_t code;   // optional: the address of a function that the step looks out for
  uint16_t at[52]; // offsets and small constants, indexed by an enum of the runtime's
};

enum runtime_entry_type {
  RUNTIME_ENTRY_START,    // comes first, with the thread pointer; `position` is the plan's serial
  RUNTIME_ENTRY_FRAME,    // innermost first
  RUNTIME_ENTRY_TEXT,     // a piece of a name of the frame before it
  RUNTIME_ENTRY_BOUNDARY, // the frames since the last one run in the native frame around `object`
  RUNTIME_ENTRY_DISCARD,  // the frames so far were still being linked, and mean nothing
  RUNTIME_ENTRY_END,      // the outermost frame was reached
};

enum {
  RUNTIME_TEXT_NAME,
  RUNTIME_TEXT_FILE,
  RUNTIME_TEXT_SCOPE, // a class
  RUNTIME_TEXT_COUNT,
  RUNTIME_TEXT_PIECE_BYTES = 28,
};

enum {
  RUNTIME_FRAME_ENDS_RUN = 1,  // it was called from C, so it has a call of the interpreter's loop
  RUNTIME_FRAME_OWN_SHIFT = 1, // the other flags are the runtime's own
};

struct runtime_entry {
  union {
    struct __attribute__((packed, aligned(4))) {
      uint64_t object; // the function
      uint64_t cookie; // tells it from any other that has had its address
      uint64_t extra;
      uint32_t position;
    };
    char text[RUNTIME_TEXT_PIECE_BYTES];
  };
  uint8_t type;
  uint8_t flags; // Of a frame: RUNTIME_FRAME_*. Of a text: whether it is the frame's last piece
  uint8_t text_index, text_size;
};

// What steps remember between samples. CPUs share it without a lock: it holds only hints.
struct runtime_memo {
  uint32_t named[16384];  // hashes of the functions whose names have been written
  uint64_t threads[1024]; // by thread id: the runtime's record of that thread
};

struct runtime_text {
  uint64_t address, size;
};

enum {
  RUNTIME_WINDOW_WORDS = 128,
  RUNTIME_STACKED_WORDS = 12,
};

// One sample's progress. The caller zeroes it, and sets the fields up to `arguments`.
struct runtime_progress {
  uint64_t pc, sp, fp;
  uint64_t thread_pointer; // 0 if unknown
  uint32_t tid, pid;
  uint64_t opcode_register; // r15 or x28, where PHP keeps its next instruction; 0 if unknown
  uint64_t arguments[2];    // the registers in which a function gets its first two; 0 if unknown

  uint32_t phase, written, text_index;
  uint32_t has_new_function;
  uint64_t slot[12];                             // indexed by an enum of the runtime's
  struct runtime_text texts[RUNTIME_TEXT_COUNT]; // still to be written
  uint64_t tail[8];
  uint64_t window_start, window_size, last_stacked; // for step_load_stacked
  union {
    uint64_t words[32];
    uint32_t ints[64];
    uint8_t bytes[256];
  } block; // the object that was read last
  uint64_t window[RUNTIME_WINDOW_WORDS + RUNTIME_STACKED_WORDS];
};

// The result of a step.
enum {
  RUNTIME_CAPTURE_WROTE = 1,
  RUNTIME_CAPTURE_LAST = 2,
};

_Static_assert(sizeof(struct runtime_plan) == 128 && sizeof(struct runtime_entry) == 32,
               "BPF and the agent must agree");
