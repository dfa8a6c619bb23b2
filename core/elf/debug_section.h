// Finds a .debug_* section, which may be compressed in the standard way or as GNU's .zdebug_*.
// Names here leave out the prefix: "info" is .debug_info.
#pragma once

#include "elf/elf_file.h"

enum section_compression {
  SECTION_PLAIN,
  SECTION_ZLIB,
  SECTION_ZSTD,
};

struct debug_section {
  struct file_range stored; // after any compression header
  uint64_t size;            // of the contents; 0 if there is no such section
  enum section_compression compression;
};

// NULL if there is none, or no file.
const Elf64_Shdr *elf_debug_section_header(const struct elf_file *file, const char *name);

// Returns 0 or a negative errno. An absent section is empty.
int elf_debug_section(const struct elf_file *file, const char *name, struct debug_section *section);
