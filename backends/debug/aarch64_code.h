// What the debugger reads from AArch64 instructions. Nothing here depends on the CPU that runs it.
#pragma once

#include "backends/debug/sequence.h"
#include "base/cursor.h"

bool aarch64_is_call(uint32_t instruction);
bool aarch64_is_system_call(uint32_t instruction);
bool aarch64_is_trap(uint32_t instruction);

// The load-exclusive and store-exclusive that `pc` is at or between. `code` is from `address` on.
// The sequence has no exits if there is none, or if it can be left in ways that cannot be foreseen.
struct sequence aarch64_sequence_at(uint64_t pc, uint64_t address, struct cursor code);
