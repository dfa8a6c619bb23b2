// HotSpot: its frames are on the stack, so the sample's copy is enough. What they mean is looked up
// later, in structures whose layout the JVM itself describes.
#pragma once

#include "runtimes/answer.h"
#include "runtimes/machine.h"

enum {
  HOTSPOT_MOST_HEAPS = 4
};

// Fields, named by their class. Some are in only a few versions.
enum hotspot_field {
  BLOCK_USED,
  BLOB_NAME,
  BLOB_BYTES,
  BLOB_FRAME_WORDS,
  BLOB_FRAME_COMPLETE,
  BLOB_CODE,
  BLOB_DATA,
  BLOB_MUTABLE_DATA,
  BLOB_RELOCATION_BYTES,
  NMETHOD_METHOD,
  NMETHOD_COMPILE_ID,
  NMETHOD_VERIFIED_ENTRY,
  NMETHOD_OSR_ENTRY,
  NMETHOD_STUBS,
  NMETHOD_DEOPT_HANDLER,
  NMETHOD_DEOPT_MH_HANDLER,
  NMETHOD_ORIGINAL_PC,
  NMETHOD_IMMUTABLE_DATA,
  NMETHOD_METADATA,
  NMETHOD_SCOPES,
  NMETHOD_PCS,
  NMETHOD_DEPENDENCIES,
  PC_OFFSET,
  PC_SCOPE,
  METHOD_CONST,
  CONST_POOL,
  CONST_FLAGS,
  CONST_CODE_BYTES,
  CONST_NAME,
  POOL_HOLDER,
  POOL_SOURCE_FILE,
  KLASS_NAME,
  KLASS_SOURCE_FILE,
  SYMBOL_LENGTH,
  SYMBOL_BODY,
  // These give the size of a type as their offset.
  BLOCK_SIZE,
  PC_SIZE,
  CONST_SIZE,
  POOL_SIZE,
  HOTSPOT_FIELD_COUNT,
};

struct hotspot_range {
  uint64_t start, end;
};

struct hotspot_layout {
  uint32_t major;
  struct hotspot_member {
    uint16_t offset, size; // the size is 0 if this version lacks it
  } fields[HOTSPOT_FIELD_COUNT];
  struct hotspot_heap {
    struct hotspot_range range;
    uint64_t segment_map, segment_shift;
  } heaps[HOTSPOT_MOST_HEAPS];
  // The interpreter, and the part of it that builds a method's frame.
  struct hotspot_range interpreter, method_entries;
  uint64_t call_stub_return; // where Java returns to native code
};

_Static_assert(sizeof(struct hotspot_layout) <= RUNTIME_LAYOUT_WORDS * sizeof(uint64_t), "");

static inline const struct hotspot_layout *hotspot_layout_of(const struct runtime_build *build) {
  return (const void *)build->layout;
}

static inline bool hotspot_range_holds(struct hotspot_range range, uint64_t address) {
  return address - range.start < range.end - range.start;
}

static inline const struct hotspot_heap *hotspot_heap_of(const struct hotspot_layout *layout,
                                                         uint64_t address) {
  for (size_t i = 0; i < HOTSPOT_MOST_HEAPS; i++)
    if (hotspot_range_holds(layout->heaps[i].range, address))
      return &layout->heaps[i];
  return NULL;
}

enum {
  // Of a pc, with a cookie that says whether it is a return address: the functions there, and a
  // hotspot_code.
  HOTSPOT_QUESTION_CODE = RUNTIME_QUESTION_FIRST,
  // Of a Method: its function, unless it is hidden, a hotspot_range of its bytecode, and its lines.
  HOTSPOT_QUESTION_METHOD,
};

struct hotspot_code {
  // As offsets from the pc.
  int32_t blob_start, blob_end;
  int32_t call_target; // of the call that returns here, or 0
  struct machine_rule rule;
  uint16_t original_pc_offset; // in the frame, if this return address stands for a deoptimization
  enum __attribute__((packed)) {
    HOTSPOT_COMPILED,
    HOTSPOT_DEOPTIMIZED,
    HOTSPOT_STUB,
    HOTSPOT_DISPATCH, // passes a call on, with no frame
  } kind;
  bool is_return_site;
};

// The rest runs in a helper.

extern const char *const hotspot_symbols[];
bool hotspot_attach(struct runtime_build *build);
// A field's value, not sign-extended. 0 if it cannot be read, or this version lacks it.
uint64_t hotspot_read(const struct hotspot_layout *layout, uint64_t object,
                      enum hotspot_field field);

// A number in the JVM's compressed streams. Moves `*address` past it.
uint32_t hotspot_take_number(const struct hotspot_layout *layout, uint64_t *address);
// Adds a method's function, at the line of the bytecode index, unless the JVM hides it.
bool hotspot_add_method(const struct hotspot_layout *layout, uint64_t method, int32_t index,
                        struct runtime_answer *answer);
bool hotspot_answer_method(const struct hotspot_layout *layout, uint64_t method,
                           struct runtime_answer *answer);
bool hotspot_answer_code(const struct hotspot_layout *layout, uint64_t pc, bool is_return,
                         struct runtime_answer *answer);
