#include "tiny_module.h"

#include "base/file.h"
#include <criterion/criterion.h>
#include <elf.h>
#include <sys/mman.h>

struct start {
  Elf64_Ehdr header;
  Elf64_Phdr segments[3];
  Elf64_Shdr sections[3];
  char names[32];
};

void tiny_module_open(struct tiny_module *module) {
  size_t size = module->rules.size, rest = TINY_RULES - TINY_CODE_END + size;
  struct start start = {
      .header = {.e_ident = {ELFMAG0, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB},
                 .e_type = ET_DYN,
                 .e_machine = ARCH_ELF_MACHINE,
                 .e_phoff = offsetof(struct start, segments),
                 .e_shoff = offsetof(struct start, sections),
                 .e_phentsize = sizeof(Elf64_Phdr),
                 .e_phnum = module->header.size ? 3 : 2,
                 .e_shentsize = sizeof(Elf64_Shdr),
                 .e_shnum = 3,
                 .e_shstrndx = 1},
      .segments = {{PT_LOAD, PF_X, TINY_CODE, TINY_CODE, 0, 0x1000, 0x1000},
                   {PT_LOAD, PF_R, TINY_CODE_END, TINY_CODE_END, 0, rest, rest},
                   {PT_GNU_EH_FRAME, PF_R, TINY_HEADER, TINY_HEADER, 0, module->header.size}},
      .sections = {{0},
                   {0, SHT_STRTAB, 0, 0, offsetof(struct start, names), sizeof start.names},
                   {1, SHT_PROGBITS, module->section_flags, TINY_RULES, TINY_RULES, size}},
  };
  memcpy(start.names + 1, module->section_name, strlen(module->section_name) + 1);
  uint8_t image[TINY_RULES] = {0};
  memcpy(image, &start, sizeof start);
  memset(image + TINY_CODE, ARCH_ELF_MACHINE == EM_X86_64 ? 0xcc : 0, TINY_CODE_END - TINY_CODE);
  for (uint64_t i = 0, pointer = TINY_CODE; pointer < TINY_CODE_END; i++, pointer += 16)
    memcpy(image + TINY_POINTERS + i * 8, &pointer, 8);
  if (module->header.size)
    memcpy(image + TINY_HEADER, module->header.data, module->header.size);
  module->fd = memfd_create("tiny", 0);
  cr_assert(file_write_all(module->fd, image, sizeof image) == 0 &&
            file_write_all(module->fd, module->rules.data, size) == 0 &&
            elf_file_open(module->fd, &module->file) == 0);
  module->region = (struct unwind_region){TINY_BIAS + TINY_CODE, TINY_BIAS + TINY_CODE_END,
                                          TINY_BIAS, unwind_table_new(module->file, NULL), module};
}

void tiny_module_close(struct tiny_module *module) {
  unwind_table_free(module->region.table);
  elf_file_free(module->file);
  fd_close(&module->fd);
  buffer_free(&module->rules);
  buffer_free(&module->header);
}

static const struct unwind_region *find_region(void *context, uint64_t address) {
  const struct unwind_region *region = context;
  return address >= region->start && address < region->end ? region : NULL;
}

struct tiny_walk tiny_module_walk(struct tiny_module *module, struct unwinder *unwinder,
                                  uint64_t address, const uint64_t *stack, size_t word_count) {
  struct unwind_input input = {.stack = (const uint8_t *)stack,
                               .stack_size = word_count * 8,
                               .find_region = find_region,
                               .context = &module->region};
  arch_registers_from_sp_pc(&input.registers, TINY_STACK, TINY_BIAS + address);
  for (uint64_t number = 0; number < ARCH_RETURN_ADDRESS; number++) {
    input.registers.value[number] = TINY_STACK + (number == ARCH_SP ? 0 : 8 * number);
    input.registers.known |= UINT64_C(1) << number;
  }
  struct tiny_walk walk = {0};
  while ((walk.end = unwinder_walk(unwinder, &input, walk.frames, ARRAY_SIZE(walk.frames),
                                   &walk.count)) == UNWIND_AGAIN)
    walk.slices++;
  return walk;
}
