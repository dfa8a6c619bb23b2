// The code in relocatable objects, as far as is needed to recognize it once it is linked.
#pragma once

#include "base/error.h"
#include "base/interner.h"

struct piece_function {
  uint64_t offset, size;
  const char *name; // interned, so equal names are equal pointers
  bool is_global;
};

enum reference_form {
  REFERENCE_NONE,
  REFERENCE_DISTANCE, // 32 bits, from the field itself
  // AArch64's instructions.
  REFERENCE_BRANCH,
  REFERENCE_PAGE, // an adrp, which says too little by itself
  REFERENCE_ADD,  // the add that completes it
};

// A field that, once linked, gives away where another piece of the same object is.
struct piece_reference {
  enum reference_form form;
  uint64_t offset;
  uint64_t page_offset; // of the adrp, for REFERENCE_ADD
  size_t target;        // an index into `pieces`
  int64_t distance;     // from the target's start to where the field leads
};

// One section of code. A linker places it whole, or drops it.
struct piece {
  uint8_t *bytes;
  uint8_t *is_open; // for each byte: the linker may change it
  uint64_t size, alignment;
  size_t object; // counted from 0
  struct piece_function *functions;
  size_t function_count, function_capacity;
  struct piece_reference *references;
  size_t reference_count, reference_capacity;
  bool needs_constructors; // it is from an archive's member that has some
};

// Zeroed is empty.
struct objects {
  struct piece *pieces;
  size_t count, capacity, object_count;
  struct interner names;
  // Of the latest object or archive.
  uint16_t machine;
  bool needs_pic;          // some code has a relocation that -fPIC would avoid
  bool lacks_machine_code; // an object holds only gcc's form for link-time optimization

  const char *tls_name; // the name of such a variable outside archives, or NULL
};

void objects_free(struct objects *objects);
// Adds an object, or every member of an archive. `bytes` may be changed, and are not kept.
int objects_add(struct objects *objects, void *bytes, size_t size, struct error *error);
