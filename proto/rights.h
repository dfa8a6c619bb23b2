// The names of the rights. Bit N of a set of rights is the right at index N.
#pragma once

#include "base/error.h"

enum {
  RIGHT_COUNT = 6,
  RIGHTS_ALL = (1 << RIGHT_COUNT) - 1,
  RIGHTS_TEXT_BYTES = 48,
};

// Adds the rights of a comma-separated list to `*rights`.
int rights_parse(const char *list, uint32_t *rights, struct error *error);
// Returns `out`.
const char *rights_format(uint32_t rights, char out[static RIGHTS_TEXT_BYTES]);
