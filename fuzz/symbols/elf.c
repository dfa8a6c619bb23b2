// The input is an ELF file, for both of its users: the agent asks it everything, and the client
// names addresses in its code.
#include "elf/symbols.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "symbols/elf_image.h"
#include <assert.h>

enum {
  ADDRESSES_PER_SECTION = 24
};

static int read_input(void *context, uint64_t offset, void *out, size_t size) {
  memcpy(out, (const uint8_t *)context + offset, size);
  return 0;
}

static void name_range(struct module_names *names, uint64_t start, uint64_t size) {
  for (uint64_t i = 0; i < ADDRESSES_PER_SECTION; i++) {
    struct frame_name frames[3];
    size_t count = module_names_lookup(names, start + size * i / ADDRESSES_PER_SECTION, frames,
                                       ARRAY_SIZE(frames));
    if (frames[count - 1].is_folded)
      count = module_names_lookup_from(names, start + size * i / ADDRESSES_PER_SECTION, start + i,
                                       frames, ARRAY_SIZE(frames));
    assert(count >= 1 && count <= ARRAY_SIZE(frames));
    for (size_t k = 0; k < count; k++)
      assert(strlen(frames[k].name) && strlen(frames[k].system_name) &&
             strlen(frames[k].file) < SIZE_MAX);
  }
}

static void check_part(struct block_cache *blocks, const struct elf_part *part, const uint8_t *data,
                       size_t size) {
  uint8_t bytes[64];
  uint64_t offset = part->bytes.size - MIN(part->bytes.size, sizeof bytes / 2);
  struct cursor end = block_cache_read_some(blocks, &part->bytes, offset, bytes, sizeof bytes);
  offset += part->bytes.offset;
  assert(!cursor_left(&end) || (offset + cursor_left(&end) <= size &&
                                memcmp(end.at, data + offset, cursor_left(&end)) == 0));
}

static void read_as_agent(const uint8_t *data, size_t size) {
  static struct block_cache *blocks;
  if (!blocks)
    blocks = block_cache_new();
  AUTO_CLOSE int fd = input_file(data, size);
  struct elf_file *file;
  if (elf_file_open(fd, &file) < 0)
    return;
  assert(!file->build_id_size || memmem(data, size, file->build_id, file->build_id_size));
  char link[32];
  if (elf_file_debug_link(file, link, sizeof link))
    assert(!strchr(link, '/'));
  uint64_t start, end, bias;
  struct elf_part part;
  if (elf_file_code_range(file, &start, &end) && elf_file_part_at(file, start, &part)) {
    elf_file_bias(file, 0x500000, 0x2000, part.bytes.offset & ~UINT64_C(0xfff), &bias);
    check_part(blocks, &part, data, size);
  }
  part = elf_segment_part(file, elf_file_segment(file, PT_GNU_EH_FRAME));
  check_part(blocks, &part, data, size);
  part = elf_section_part(file, elf_file_section(file, ".eh_frame"));
  check_part(blocks, &part, data, size);
  for (int is_dynamic = 0; is_dynamic < 2; is_dynamic++) {
    Elf64_Sym found[2] = {0};
    elf_symbols_find(file, is_dynamic ? SHT_DYNSYM : SHT_SYMTAB,
                     (const char *const[]){"main", "exported"}, 2, &(uint64_t){0}, found);
    assert(!found[0].st_name || memmem(data, size, "main", 4));
  }
  elf_file_is_program(file);
  elf_file_free(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  read_as_agent(data, size);
  unsetenv("DEBUGINFOD_URLS");
  // The last byte of e_ident is padding, and here chooses how the module is treated.
  uint8_t choices = size >= EI_NIDENT ? data[EI_NIDENT - 1] : 0;
  struct module_source source = {
      choices & 1 ? "[vdso]" : "/nonexistent/module", "", -1, {size, read_input, (void *)data}};
  struct module_names *names =
      module_names_open(&source, &(struct symbol_options){.source_lines = !(choices & 2)});
  name_range(names, 0, size);
  struct elf_image *image;
  if (elf_image_open(file_bytes_from_remote(&source.file), &image) == 0)
    for (size_t i = 0; i < MIN(image->elf->section_count, 64); i++)
      if (image->elf->sections[i].sh_flags & SHF_EXECINSTR)
        name_range(names, image->elf->sections[i].sh_addr, image->elf->sections[i].sh_size);
  elf_image_free(image);
  module_names_free(names);
  return 0;
}
