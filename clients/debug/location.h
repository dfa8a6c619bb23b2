// DWARF location expressions: where a variable is, in one frame of a stopped thread.
#pragma once

#include "base/error.h"
#include <elfutils/libdw.h>

struct location {
  enum {
    LOCATION_MEMORY,
    LOCATION_REGISTER,
    LOCATION_VALUE, // it is nowhere, but its value is known
  } kind;
  uint64_t number; // the address, the DWARF register or the value
};

// Each function returns 0, or a negative errno after writing to the same error.
struct location_frame {
  uint64_t bias;
  int (*read_register)(void *context, uint64_t number, uint64_t *value);
  int (*read_memory)(void *context, uint64_t address, void *out, size_t size);
  int (*frame_address)(void *context, uint64_t *cfa);
  int (*frame_base)(void *context, uint64_t *base);
  void *context;
};

// `attribute` is where the operations came from; NULL if they need nothing of it.
int location_evaluate(const Dwarf_Op *operations, size_t count, Dwarf_Attribute *attribute,
                      const struct location_frame *frame, struct location *location,
                      struct error *error);
