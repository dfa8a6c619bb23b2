// A generated ELF file whose code is all traps, so that only its rules can unwind it.
#pragma once

#include "base/buffer.h"
#include "unwind/unwind.h"

enum {
  TINY_CODE = 0x1000, // file offsets equal addresses
  TINY_CODE_END = 0x2000,
  TINY_POINTERS = 0x2000, // word N holds TINY_CODE + 16 * N, for indirect pointers
  TINY_HEADER = 0x2800,
  TINY_RULES = 0x3000,
  TINY_BIAS = 0x500000,
  TINY_STACK = 0x7f0000,
};

struct tiny_module {
  const char *section_name; // of `rules`
  struct buffer rules, header;
  uint64_t section_flags;
  int fd;
  struct elf_file *file;
  struct unwind_region region;
};

// Writes the file and opens it. There is an .eh_frame_hdr if `header` is not empty.
void tiny_module_open(struct tiny_module *module);
void tiny_module_close(struct tiny_module *module);

struct tiny_walk {
  enum unwind_end end;
  size_t count, slices;
  struct unwind_frame frames[4];
};

// Walks from `address`, with register N holding TINY_STACK + 8 * N, except for the stack pointer.
struct tiny_walk tiny_module_walk(struct tiny_module *module, struct unwinder *unwinder,
                                  uint64_t address, const uint64_t *stack, size_t word_count);
