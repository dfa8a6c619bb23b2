// Reads and inflates the sections that elf/debug_section.h finds.
#pragma once

#include "elf/debug_section.h"
#include "symbols/elf_image.h"

bool debug_section_exists(const struct elf_image *image, const char *name);

// Each returns 0 or a negative errno, which the image also notes. An absent section is empty.
int debug_section_find(struct elf_image *image, const char *name, struct debug_section *section);
// Fills `section->size` bytes.
int debug_section_read(struct elf_image *image, const struct debug_section *section, void *out);
int debug_section_load(struct elf_image *image, const char *name, struct blob *out);
