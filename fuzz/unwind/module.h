// A sound ELF file around code and rules from an input, so that no mutation is spent on headers.
#pragma once

#include "base/buffer.h"
#include "elf/elf_file.h"

// File offsets equal addresses.
enum {
  MODULE_CODE = 0x400,
  MODULE_MOST_CODE_BYTES = 0x800,
  MODULE_INDEX = 0xc00,
  MODULE_MOST_INDEX_BYTES = 0x400,
  MODULE_RULES = 0x1000,
};

enum module_section {
  MODULE_EH_FRAME,
  MODULE_DEBUG_FRAME,
  MODULE_COMPRESSED_DEBUG_FRAME,
  MODULE_ZDEBUG_FRAME,
  MODULE_GO_TABLE,
  MODULE_SECTION_COUNT,
};

struct module_parts {
  struct cursor code;  // the entry point is its start
  struct cursor index; // .eh_frame_hdr; may be empty
  struct cursor rules; // before any compression
  enum module_section section;
  bool is_program;
};

struct test_module {
  int fd;
  struct elf_file *file;
};

struct test_module test_module_open(const struct module_parts *parts);
void test_module_close(struct test_module *module);

// An .eh_frame of one function, from the instructions of its CIE and its own.
void eh_frame_append(struct buffer *out, struct cursor common, struct cursor own, uint32_t start,
                     uint32_t size, bool is_signal_frame);
