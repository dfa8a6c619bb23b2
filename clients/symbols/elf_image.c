#include "symbols/elf_image.h"
#include "base/text.h"
#include <errno.h>

int elf_image_note(struct elf_image *image, int result) {
  if (result < 0 && !image->damage)
    image->damage = result;
  return result;
}

int elf_image_load(struct elf_image *image, uint64_t offset, uint64_t size, struct blob *out) {
  *out = (struct blob){0};
  int result = size > file_bytes_size(image->file) ? -EBADMSG : blob_allocate(out, size);
  if (result == 0)
    result = file_bytes_read(image->file, offset, out->data, out->size);
  if (result < 0)
    blob_free(out);
  return elf_image_note(image, result);
}

int elf_image_load_section(struct elf_image *image, const Elf64_Shdr *section, struct blob *out) {
  *out = (struct blob){0};
  if (!section || section->sh_type == SHT_NOBITS)
    return 0;
  return elf_image_load(image, section->sh_offset, section->sh_size, out);
}

int elf_image_load_address(struct elf_image *image, uint64_t address, uint64_t size,
                           struct blob *out) {
  struct elf_part part;
  *out = (struct blob){0};
  return elf_file_part_at(image->elf, address, &part)
             ? elf_image_load(image, part.bytes.offset, MIN(size, part.bytes.size), out)
             : elf_image_note(image, -EBADMSG);
}

static ssize_t image_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  struct elf_image *image = (struct elf_image *)source;
  uint64_t file_size = file_bytes_size(image->file);
  size = offset < file_size ? MIN(size, file_size - offset) : 0;
  int result = size ? elf_image_note(image, file_bytes_read(image->file, offset, out, size)) : 0;
  return result < 0 ? result : (ssize_t)size;
}

int elf_image_open(struct file_bytes *file, struct elf_image **image) {
  *image = NULL;
  if (!file)
    return -ENOENT;
  struct elf_image *opened = calloc(1, sizeof *opened);
  if (!opened) {
    file_bytes_free(file);
    return -ENOMEM;
  }
  *opened = (struct elf_image){{image_read, file_serial_next()}, file};
  int result = elf_file_open_any(&opened->source, &opened->elf);
  if (result < 0) {
    elf_image_free(opened);
    return result == -ENOTSUP ? -ENOEXEC : result;
  }
  elf_image_note(opened, opened->elf->section_error);
  text_from_bytes_hex(opened->build_id, opened->elf->build_id, opened->elf->build_id_size);
  *image = opened;
  return 0;
}

void elf_image_free(struct elf_image *image) {
  if (!image)
    return;
  file_bytes_free(image->file);
  elf_file_free(image->elf);
  free(image);
}
