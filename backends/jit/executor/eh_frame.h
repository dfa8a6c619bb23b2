// Lists the functions that an .eh_frame section describes. The C++ unwinder checks nothing, and
// would crash on a malformed section at some later throw, so each is read through first.
#pragma once

#include "base/cursor.h"
#include "base/error.h"

struct eh_function {
  uint64_t start, size;
  uint64_t entry; // the address of its FDE
};

// Zeroed is empty. The caller frees `functions`, also after a failure.
struct eh_frame {
  struct eh_function *functions;
  size_t count, capacity;
  bool is_terminated; // by an entry of length 0
};

// `address` is where the bytes lie when they are used. Returns 0, -EINVAL or -ENOMEM.
int eh_frame_read(struct cursor bytes, uint64_t address, struct eh_frame *section,
                  struct error *error);
