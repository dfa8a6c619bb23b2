// What a JIT compiler's machine code says of its frame, read from the target in a helper.
#pragma once

#include "unwind/instruction.h"

// Where a frame's caller is. Its stack pointer is `bytes` above this frame's. The return address is
// in the word below that, and the frame pointer in the next, unless they are in their registers.
struct machine_rule {
  uint32_t bytes;
  bool is_known, keeps_fp, keeps_link;
};

// The register in which a function gets its first (0) or second (1) argument.
static inline uint8_t machine_argument_register(unsigned index) {
  return (uint8_t)(ARCH_HAS_LINK_REGISTER ? index : 5 - index);
}

// Where an argument is while a function starts. Offsets count from its entry.
struct machine_argument {
  uint16_t register_end; // before this offset, it is still in its register
  uint16_t spill_end;    // from there to this one, it is `spill_bytes` above the stack pointer
  uint16_t spill_bytes;
};

// `code` is the start of the function. Only its first straight run of instructions is followed.
struct machine_argument machine_follow_argument(struct cursor code, unsigned index);
struct instruction machine_decode(uint64_t address);
// Whether a call returns to `pc`. Sets `*target` to what it calls, or to 0 if that is not fixed.
bool machine_follows_call(uint64_t pc, uint64_t *target);
// The rule at `pc`, if that is within the few instructions from `entry` that build a frame of
// `frame_bytes`. With 0 for those, the frame is built once its frame pointer is set.
struct machine_rule machine_prologue_rule(uint64_t entry, uint64_t pc, uint32_t frame_bytes);
// The rule at `pc`, if a return follows it closely that needs no frame pointer.
struct machine_rule machine_epilogue_rule(uint64_t pc);
// For code that keeps a frame pointer whenever it has a frame: the rule at `pc`, if what follows
// shows that it has none there, or not yet.
struct machine_rule machine_rule_ahead(uint64_t pc);
