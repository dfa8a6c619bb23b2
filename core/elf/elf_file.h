// The headers of an ELF file, read with pread. The file is untrusted and can shrink while open,
// so it is never mapped. Opening costs the same whatever the file's size.
#pragma once

#include "elf/block_cache.h"

// Limit: section headers searched. Past it: later sections are not found.
#define LIMIT_ELF_SECTION_COUNT 1024U
// Limit: section names searched. Past it: later sections are not found.
#define LIMIT_ELF_SECTION_NAMES_BYTES (64 * KIB)

enum {
  ELF_BUILD_ID_MAX_BYTES = 64
};

struct elf_file;

// Borrows `fd`, which must outlive the result. Returns 0, -ENOEXEC for a file that is not ELF,
// -ENOTSUP for a 32-bit or big-endian one, -EBADMSG for a malformed one, or another
// negative errno.
int elf_file_open(int fd, struct elf_file **file);
void elf_file_free(struct elf_file *file);

// Returns the size of the GNU build id, or 0 if there is none.
size_t elf_file_build_id(const struct elf_file *file, const uint8_t **bytes);

// The file name in .gnu_debuglink. False if there is none, or if it is not a plain name.
bool elf_file_debug_link(const struct elf_file *file, char *name, size_t name_size);

// For an executable mapping of `size` bytes of the file from `offset`, placed at `start`: what to
// subtract from an address in memory to get the file's own (link-time) address.
bool elf_file_bias(const struct elf_file *file, uint64_t start, uint64_t size, uint64_t offset,
                   uint64_t *bias);

// An EM_ value.
uint16_t elf_file_machine(const struct elf_file *file);
uint64_t elf_file_entry(const struct elf_file *file);

// Whether the file is surely meant to be run. A library's entry point may mean nothing.
bool elf_file_is_program(const struct elf_file *file);

// The addresses from the first executable segment to the end of the last. False if there is none.
bool elf_file_code_range(const struct elf_file *file, uint64_t *start, uint64_t *end);

// Part of a file, and the address at which it is loaded.
struct elf_part {
  struct file_range bytes;
  uint64_t address;
  bool is_compressed; // the bytes begin with an Elf64_Chdr
};

// From `address` to the end of the file's part of the loadable segment that holds it.
bool elf_file_part_at(const struct elf_file *file, uint64_t address, struct elf_part *part);

// The first segment of a PT_ type.
bool elf_file_segment(const struct elf_file *file, uint32_t type, struct elf_part *part);

// Sets `parts[i]` to the section called `names[i]`, or to zeros if the file has no bytes for it.
// Each call reads the section headers. Returns 0, or -ENOMEM with every part set to zeros.
int elf_file_sections(const struct elf_file *file, const char *const *names, size_t count,
                      struct elf_part *parts);
