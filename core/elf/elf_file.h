// The headers of an ELF file, read with pread. The file is untrusted and can shrink while open,
// so it is never mapped. Opening costs the same whatever the file's size.
#pragma once

#include "base/macros.h"

enum {
  ELF_BUILD_ID_MAX_BYTES = 64
};

struct elf_file;

// Borrows `fd`, which must outlive the result. Returns 0, -ENOEXEC for a file that is not ELF,
// -EBADMSG for a malformed one, or another negative errno.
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
