// The registers of the target's CPU: their names, and where the agent's register sets keep them.
#pragma once

#include "base/buffer.h"

enum {
  REGISTER_SET_BYTES = 1024,
  REGISTER_SET_GENERAL = 0,
  REGISTER_SET_FLOATING = 1,
  REGISTER_NO_DWARF = 0xff,
};

struct cpu_register {
  char name[12];
  const char *feature, *type; // as GDB's target descriptions have them
  uint8_t set, dwarf, size;
  uint8_t stored_size; // in the set; the rest of `size` is zeros
  uint16_t offset;
  const struct register_packing *packing; // NULL unless the set has it in another form
};

struct register_packing {
  void (*load)(const uint8_t *set, uint8_t *value);
  void (*store)(uint8_t *set, const uint8_t *value);
};

// In the order that a gdb assumes if it cannot read their description.
struct register_file {
  const struct target_cpu *cpu;
  struct cpu_register all[192];
  size_t count;
  size_t leading_count; // those at the start, which are all of the general set
};

// A group of registers in GDB's target descriptions.
struct register_feature {
  const char *name;
  void (*describe_types)(struct buffer *xml); // may be NULL
};

// One architecture. The client has them all, whichever it runs on.
struct target_cpu {
  const char *name; // as the agent gives it
  const char *gdb_name, *gdb_feature_prefix;
  const struct register_feature *features; // up to one with no name
  uint8_t fp, sp, pc;  // DWARF numbers; the agent recovers those up to `pc` in any frame
  uint8_t link;        // the same, or REGISTER_NO_DWARF
  uint8_t telling_set; // says which of the optional registers the CPU has
  void (*list_registers)(struct register_file *file, const uint8_t *telling);
  const char *thread_pointer;
  // Thread-local blocks follow a header of this size there. With none, they lie below it.
  uint8_t thread_header_bytes;
};

extern const struct target_cpu target_x86_64, target_aarch64;

// NULL for one that the client does not know.
const struct target_cpu *target_cpu_find(const char *name);

// `telling` is the CPU's `telling_set`; or NULL for the registers that every such CPU has.
void register_file_init(struct register_file *file, const struct target_cpu *cpu,
                        const uint8_t *telling);
// Each may return NULL.
const struct cpu_register *register_by_name(const struct register_file *file, const char *name);
const struct cpu_register *register_by_dwarf(const struct register_file *file, uint64_t number);

// `value` has the register's `size`, and `set` is the one that holds it.
void register_load(const struct cpu_register *cpu_register, const uint8_t *set, uint8_t *value);
void register_store(const struct cpu_register *cpu_register, uint8_t *set, const uint8_t *value);

// GDB's target.xml, in which a register's number is its place in `all`.
void register_file_describe(const struct register_file *file, struct buffer *xml);

// For the files of the architectures.

// Stands for `count` registers, `stride` bytes apart, whose names have a number.
struct register_family {
  struct cpu_register first;
  const char *suffix;
  unsigned number, count, stride;
};

void register_file_add(struct register_file *file, const struct cpu_register *added, size_t count);
void register_file_add_family(struct register_file *file, const struct register_family *family);
// `names` has one for each bit, each followed by a comma.
void register_describe_flags(struct buffer *xml, const char *type, const char *names);
