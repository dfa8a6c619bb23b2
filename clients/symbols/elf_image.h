// An ELF file of any little-endian architecture, of which only the headers have been read.
// libelf wants a descriptor or the whole file; this works on pieces that may cross a network.
#pragma once

#include "elf/elf_file.h"
#include "symbols/blob.h"
#include "symbols/file_bytes.h"
#include <elf.h>

// 32-bit headers are widened.
struct elf_image {
  struct file_bytes *file;
  size_t word_bytes;
  uint16_t machine;
  Elf64_Phdr *segments;
  size_t segment_count;
  Elf64_Shdr *sections;
  size_t section_count;
  struct blob section_names;
  char build_id[ELF_BUILD_ID_MAX_BYTES * 2 + 1]; // hex, or ""
  int damage; // the first negative errno that any read of the file met, or 0
};

// Takes over `file`, even on failure. Returns 0, -ENOENT for a NULL file, -ENOEXEC for one that
// is not ELF, or another negative errno. Bad section headers only set `damage`.
int elf_image_open(struct file_bytes *file, struct elf_image **image);
void elf_image_free(struct elf_image *image);

// Records `result` in `damage` if it is the first failure, and returns it.
int elf_image_note(struct elf_image *image, int result);

// These find only what has bytes in the file, and accept a NULL image.
const Elf64_Shdr *elf_image_section(const struct elf_image *image, const char *name);
const Elf64_Shdr *elf_image_section_of_type(const struct elf_image *image, uint32_t type);
const Elf64_Phdr *elf_image_segment(const struct elf_image *image, uint32_t type);

// Each returns 0, or a negative errno and leaves `out` empty. A NULL section gives no bytes.
int elf_image_load(struct elf_image *image, uint64_t offset, uint64_t size, struct blob *out);
int elf_image_load_section(struct elf_image *image, const Elf64_Shdr *section, struct blob *out);
// Loads from link-time `address`, up to `size` bytes or the end of its segment.
int elf_image_load_address(struct elf_image *image, uint64_t address, uint64_t size,
                           struct blob *out);

// The value of a tag in the bytes of PT_DYNAMIC, or 0.
uint64_t elf_image_dynamic_value(const struct elf_image *image, const struct blob *dynamic,
                                 uint64_t tag);
