#include "symbols/debug_section.h"
#include <errno.h>
#include <libdeflate.h>
#include <zstd.h>

// Limit: a compressed section's ratio. Past it: it counts as damaged.
#define LIMIT_MODULE_EXPANSION 1032U

bool debug_section_exists(const struct elf_image *image, const char *name) {
  return elf_debug_section_header(elf_image_headers(image), name);
}

int debug_section_find(struct elf_image *image, const char *name, struct debug_section *section) {
  int result = elf_debug_section(image->elf, name, section);
  if (result == 0 &&
      (section->stored.offset + section->stored.size > file_bytes_size(image->file) ||
       section->size / LIMIT_MODULE_EXPANSION > section->stored.size))
    result = -EBADMSG;
  if (result == 0 && section->size > LIMIT_MODULE_SECTION_BYTES)
    result = -EFBIG;
  if (result < 0)
    *section = (struct debug_section){0};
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
    return elf_image_note(image, file_bytes_read(image->file, section->stored.offset, out, size));
  AUTO_BLOB struct blob stored = {0};
  int result = elf_image_load(image, section->stored.offset, section->stored.size, &stored);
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
