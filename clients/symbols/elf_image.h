// An ELF file of any little-endian architecture, whose bytes may cross a network, and from which
// whole tables are loaded.
#pragma once

#include "elf/elf_file.h"
#include "symbols/blob.h"
#include "symbols/file_bytes.h"

struct elf_image {
  struct elf_source source; // reads `file`
  struct file_bytes *file;
  struct elf_file *elf;
  char build_id[ELF_BUILD_ID_MAX_BYTES * 2 + 1]; // hex, or ""
  int damage; // the first negative errno that any read of the file met, or 0
};

// Takes over `file`, even on failure. Returns 0, -ENOENT for a NULL file, -ENOEXEC for one that
// is not ELF, or another negative errno. Bad section headers only set `damage`.
int elf_image_open(struct file_bytes *file, struct elf_image **image);
void elf_image_free(struct elf_image *image);

// Records `result` in `damage` if it is the first failure, and returns it.
int elf_image_note(struct elf_image *image, int result);

static inline const struct elf_file *elf_image_headers(const struct elf_image *image) {
  return image ? image->elf : NULL;
}

// These find only what has bytes in the file, and accept a NULL image.
static inline const Elf64_Shdr *elf_image_section(const struct elf_image *image, const char *name) {
  return elf_file_section(elf_image_headers(image), name);
}

static inline const Elf64_Shdr *elf_image_section_of_type(const struct elf_image *image,
                                                          uint32_t type) {
  return elf_file_section_of_type(elf_image_headers(image), type);
}

// Each returns 0, or a negative errno and leaves `out` empty. A NULL section gives no bytes.
int elf_image_load(struct elf_image *image, uint64_t offset, uint64_t size, struct blob *out);
int elf_image_load_section(struct elf_image *image, const Elf64_Shdr *section, struct blob *out);
// Loads from link-time `address`, up to `size` bytes or the end of its segment.
int elf_image_load_address(struct elf_image *image, uint64_t address, uint64_t size,
                           struct blob *out);
