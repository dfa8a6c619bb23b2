#include "elf/debug_section.h"

#include <errno.h>
#include <stdio.h>

enum {
  COMPRESS_ZSTD = 2,     // ELFCOMPRESS_ZSTD, which older elf.h lacks
  GNU_HEADER_BYTES = 12, // "ZLIB" and a big-endian size
};

const Elf64_Shdr *elf_debug_section_header(const struct elf_file *file, const char *name) {
  char full_name[64];
  snprintf(full_name, sizeof full_name, ".zdebug_%s", name);
  const Elf64_Shdr *old_form = elf_file_section(file, full_name);
  full_name[1] = '.';
  const Elf64_Shdr *standard = elf_file_section(file, full_name + 1);
  return standard ? standard : old_form;
}

int elf_debug_section(const struct elf_file *file, const char *name,
                      struct debug_section *section) {
  const Elf64_Shdr *found = elf_debug_section_header(file, name);
  struct file_range stored = elf_section_part(file, found).bytes;
  bool is_gnu = found && elf_file_section_name(file, found)[1] == 'z';
  bool is_compressed = is_gnu || (found && (found->sh_flags & SHF_COMPRESSED));
  *section = (struct debug_section){stored, is_compressed ? 0 : stored.size};
  if (!is_compressed)
    return 0;
  uint8_t bytes[sizeof(Elf64_Chdr)];
  size_t word = file->word_bytes, size = is_gnu ? GNU_HEADER_BYTES : 3 * word;
  int result = file_range_read(&stored, 0, bytes, size);
  if (result < 0)
    return result;
  struct cursor header = cursor_make(bytes, size);
  uint32_t type = (uint32_t)cursor_uint(&header, is_gnu ? 4 : word);
  bool is_zlib = is_gnu ? memcmp(bytes, "ZLIB", 4) == 0 : type == ELFCOMPRESS_ZLIB;
  if (!is_zlib && (is_gnu || type != COMPRESS_ZSTD))
    return -EBADMSG;
  *section = (struct debug_section){{stored.source, stored.offset + size, stored.size - size},
                                    is_gnu ? __builtin_bswap64(cursor_u64(&header))
                                           : cursor_uint(&header, word),
                                    is_zlib ? SECTION_ZLIB : SECTION_ZSTD};
  return 0;
}
