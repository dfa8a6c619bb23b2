// The registers of the target's CPU: their names, and where the agent's register sets keep them.
#pragma once

#include "base/buffer.h"

enum {
  REGISTER_SET_BYTES = 1024,
  REGISTER_SET_GENERAL = 0,
  REGISTER_SET_FLOATING = 1,
  REGISTER_NO_DWARF = 0xff,
  // DWARF numbers.
  REGISTER_FP = 6,
  REGISTER_SP = 7,
  REGISTER_PC = 16,
};

struct cpu_register {
  char name[12];
  const char *feature, *type; // as GDB's target descriptions have them
  uint8_t set, dwarf, size;
  uint8_t stored_size; // in the set; the rest of `size` is zeros
  uint16_t offset;
};

// Those of the general set come first.
struct register_file {
  struct cpu_register all[192];
  size_t count, general_count;
};

// `floating` is that set, which says what else the CPU has; or NULL for what every CPU has.
void register_file_init(struct register_file *file, const uint8_t *floating);
// Each may return NULL.
const struct cpu_register *register_by_name(const struct register_file *file, const char *name);
const struct cpu_register *register_by_dwarf(const struct register_file *file, uint64_t number);

// `value` has the register's `size`, and `set` is the one that holds it.
void register_load(const struct cpu_register *cpu_register, const uint8_t *set, uint8_t *value);
void register_store(const struct cpu_register *cpu_register, uint8_t *set, const uint8_t *value);

// GDB's target.xml, in which a register's number is its place in `all`.
void register_file_describe(const struct register_file *file, struct buffer *xml);
