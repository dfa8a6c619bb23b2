// A .debug_* section, which may be compressed in the standard way or as GNU's .zdebug_*.
// Names here leave out the prefix: "info" is .debug_info.
#pragma once

#include "symbols/elf_image.h"

enum section_compression {
  SECTION_PLAIN,
  SECTION_ZLIB,
  SECTION_ZSTD,
};

struct debug_section {
  uint64_t offset, stored_size; // in the file, after any compression header
  uint64_t size;                // of the contents; 0 if there is no such section
  enum section_compression compression;
};

bool debug_section_exists(const struct elf_image *image, const char *name);

// Each returns 0 or a negative errno, which the image also notes. An absent section is empty.
int debug_section_find(struct elf_image *image, const char *name, struct debug_section *section);
// Fills `section->size` bytes.
int debug_section_read(struct elf_image *image, const struct debug_section *section, void *out);
int debug_section_load(struct elf_image *image, const char *name, struct blob *out);
