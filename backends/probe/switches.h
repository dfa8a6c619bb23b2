// Follows registers along one path through a function, just far enough to read the table that a
// `switch` jumps through. A table counts only if the path has checked its index.
#pragma once

#include "elf/elf_file.h"
#include "unwind/instruction.h"

// Limit: cases of a `switch` in a probed function. Past it: its table is not read.
#define LIMIT_PROBE_SWITCH_CASES 4096U

struct switch_table {
  uint64_t address, base; // an entry leads to base + (entry << shift)
  uint16_t count;
  uint8_t entry_bytes, shift;
  bool is_signed;
};

// Zeroed, it knows nothing.
struct switch_state {
  uint64_t constants[GENERAL_REGISTER_COUNT]; // 0 if unknown
  uint16_t counts[GENERAL_REGISTER_COUNT];    // the register is below this; 0 if unknown
  struct switch_table table;
  uint32_t entry_in, target_in; // the bit of a register that has one of the table's
  // An operand that has been compared with `compared_count` - 1, and one in memory that was below.
  uint64_t compared, bounded;
  uint16_t compared_count, bounded_count;
};

// Moves past an instruction. Of a branch, call it for each way.
void switch_state_step(struct switch_state *state, uint64_t address, const uint8_t *bytes,
                       struct instruction instruction, bool is_taken);
// At an indirect jump.
bool switch_state_find_table(const struct switch_state *state, const uint8_t *bytes,
                             struct instruction instruction, struct switch_table *table);
bool switch_table_read(const struct switch_table *table, const struct elf_file *elf, size_t index,
                       uint64_t *target);
