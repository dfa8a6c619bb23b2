// GDB's protocol numbers signals its own way.
#pragma once

#include <stdint.h>

uint32_t signal_to_gdb(uint32_t signal);
// 0 for one that Linux does not have.
uint32_t signal_from_gdb(uint64_t number);
