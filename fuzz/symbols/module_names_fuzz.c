// The input is a module, served as by the agent, in whose code addresses are then named.
#include "fuzz/harness.h"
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
    assert(count >= 1 && count <= ARRAY_SIZE(frames));
    for (size_t k = 0; k < count; k++)
      assert(strlen(frames[k].name) && strlen(frames[k].system_name) &&
             strlen(frames[k].file) < SIZE_MAX);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  unsetenv("DEBUGINFOD_URLS");
  // The last byte of e_ident is padding, and here chooses how the module is treated.
  uint8_t choices = size >= EI_NIDENT ? data[EI_NIDENT - 1] : 0;
  struct module_source source = {
      choices & 1 ? "[vdso]" : "/nonexistent/module", "", -1, {size, read_input, (void *)data}};
  struct module_names *names =
      module_names_open(&source, &(struct naming_options){.source_lines = !(choices & 2)});
  name_range(names, 0, size);
  struct elf_image *image;
  if (elf_image_open(file_bytes_from_remote(&source.file), &image) == 0)
    for (size_t i = 0; i < MIN(image->section_count, 64); i++)
      if (image->sections[i].sh_flags & SHF_EXECINSTR)
        name_range(names, image->sections[i].sh_addr, image->sections[i].sh_size);
  elf_image_free(image);
  module_names_free(names);
  return 0;
}
