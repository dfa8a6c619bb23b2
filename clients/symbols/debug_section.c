#include "symbols/debug_section.h"
#include <errno.h>
#include <libdeflate.h>
#include <stdio.h>
#include <zstd.h>

// Limit: a compressed section's ratio. Past it: it counts as damaged.
#define LIMIT_MODULE_EXPANSION 1032U

enum {
  COMPRESS_ZSTD = 2,     // ELFCOMPRESS_ZSTD, which older elf.h lacks
  GNU_HEADER_BYTES = 12, // "ZLIB" and a big-endian size
};

static const Elf64_Shdr *find_header(const struct elf_image *image, const char *prefix,
                                     const char *name) {
  char full_name[64];
  snprintf(full_name, sizeof full_name, "%s%s", prefix, name);
  return elf_image_section(image, full_name);
}

bool debug_section_exists(const struct elf_image *image, const char *name) {
  return find_header(image, ".debug_", name) || find_header(image, ".zdebug_", name);
}

static int read_compression_header(struct elf_image *image, bool is_gnu,
                                   struct debug_section *section) {
  size_t word = image->word_bytes;
  size_t header_bytes = is_gnu ? GNU_HEADER_BYTES : 3 * word;
  uint8_t header[sizeof(Elf64_Chdr)];
  if (section->stored_size < header_bytes)
    return -EBADMSG;
  int result = file_bytes_read(image->file, section->offset, header, header_bytes);
  if (result < 0)
    return result;
  struct cursor cursor = cursor_make(header, header_bytes);
  uint32_t type = (uint32_t)cursor_uint(&cursor, is_gnu ? 4 : word);
  section->size = is_gnu ? __builtin_bswap64(cursor_u64(&cursor)) : cursor_uint(&cursor, word);
  section->offset += header_bytes;
  section->stored_size -= header_bytes;
  if (is_gnu ? memcmp(header, "ZLIB", 4) == 0 : type == ELFCOMPRESS_ZLIB)
    section->compression = SECTION_ZLIB;
  else if (type == COMPRESS_ZSTD)
    section->compression = SECTION_ZSTD;
  else
    return -EBADMSG;
  return section->size / LIMIT_MODULE_EXPANSION > section->stored_size ? -EBADMSG : 0;
}

int debug_section_find(struct elf_image *image, const char *name, struct debug_section *section) {
  *section = (struct debug_section){0};
  const Elf64_Shdr *standard = find_header(image, ".debug_", name);
  const Elf64_Shdr *header = standard ? standard : find_header(image, ".zdebug_", name);
  if (!header)
    return 0;
  struct debug_section found = {header->sh_offset, header->sh_size, header->sh_size};
  uint64_t file_size = file_bytes_size(image->file);
  int result = found.offset > file_size || found.size > file_size - found.offset ? -EBADMSG : 0;
  if (result == 0 && (!standard || header->sh_flags & SHF_COMPRESSED))
    result = read_compression_header(image, !standard, &found);
  if (result == 0 && found.size > LIMIT_MODULE_SECTION_BYTES)
    result = -EFBIG;
  if (result == 0)
    *section = found;
  return elf_image_note(image, result);
}

static int inflate_zlib(const struct blob *stored, void *out, size_t size) {
  struct libdeflate_decompressor *decompressor = libdeflate_alloc_decompressor();
  if (!decompressor)
    return -ENOMEM;
  enum libdeflate_result result =
      libdeflate_zlib_decompress(decompressor, stored->data, stored->size, out, size, NULL);
  libdeflate_free_decompressor(decompressor);
  return result == LIBDEFLATE_SUCCESS ? 0 : -EBADMSG;
}

int debug_section_read(struct elf_image *image, const struct debug_section *section, void *out) {
  size_t size = (size_t)section->size;
  if (section->compression == SECTION_PLAIN)
    return elf_image_note(image, file_bytes_read(image->file, section->offset, out, size));
  AUTO_BLOB struct blob stored = {0};
  int result = elf_image_load(image, section->offset, section->stored_size, &stored);
  if (result < 0)
    return result;
  if (section->compression == SECTION_ZLIB)
    result = inflate_zlib(&stored, out, size);
  else if (ZSTD_decompress(out, size, stored.data, stored.size) != size)
    result = -EBADMSG;
  return elf_image_note(image, result);
}

int debug_section_load(struct elf_image *image, const char *name, struct blob *out) {
  struct debug_section section;
  *out = (struct blob){0};
  int result = debug_section_find(image, name, &section);
  if (result < 0 || !section.size)
    return result;
  result = blob_allocate(out, section.size);
  if (result == 0)
    result = debug_section_read(image, &section, out->data);
  if (result < 0)
    blob_free(out);
  return elf_image_note(image, result);
}
