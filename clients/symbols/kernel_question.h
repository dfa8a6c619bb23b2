// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What kernel_lookup.c asks of its BPF program.
#pragma once

#include <stdint.h>

struct kernel_question {
  uint64_t address;
  union {
    char name[256];
    uint64_t words[32];
  };
};
