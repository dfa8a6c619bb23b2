#include "symbols/stubs.h"
#include "base/array.h"
#include "base/text.h"

#define X86_ENDBR64 0xfa1e0ff3U
#define ARM64_BTI_C 0xd503245fU

enum {
  X86_BND_PREFIX = 0xf2,
  X86_JUMP = 0xe9,
  X86_SHORT_JUMP = 0xeb,
  X86_PUSH = 0x68,
  X86_JUMP_THROUGH_MEMORY = 0x25ff,
  JUMP_FUNCTION_BYTES = 16, // a landing pad, a jump and padding
  VDSO_SYMBOLS = 256,       // far more than any has
};

// Relocations, while the stubs are being read.
struct plt_reader {
  struct stubs *stubs;
  struct range_index slots; // GOT slots; values index `stubs->targets`
  size_t lazy_count;        // of the first targets, those of .rela.plt
};

static bool is_plt_section(const struct elf_image *image, const Elf64_Shdr *section) {
  const char *name = elf_file_section_name(image->elf, section);
  return text_starts_with(name, ".plt") || strcmp(name, ".iplt") == 0;
}

bool stubs_is_plt(const struct elf_image *image, uint64_t address) {
  for (size_t i = 0; image && i < image->elf->section_count; i++) {
    const Elf64_Shdr *section = &image->elf->sections[i];
    if (address - section->sh_addr < section->sh_size && is_plt_section(image, section))
      return true;
  }
  return false;
}

static void read_relocations(struct plt_reader *reader, struct elf_image *image, const char *name,
                             uint64_t skipped_count) {
  struct stubs *stubs = reader->stubs;
  const Elf64_Shdr *section = elf_image_section(image, name);
  if (!section || skipped_count > section->sh_size / sizeof(Elf64_Rela))
    return;
  uint64_t skipped = skipped_count * sizeof(Elf64_Rela);
  AUTO_BLOB struct blob bytes = {0};
  elf_image_load(image, section->sh_offset + skipped, section->sh_size - skipped, &bytes);
  for (struct cursor cursor = blob_cursor(&bytes, 0); cursor_left(&cursor);) {
    uint64_t slot = cursor_u64(&cursor);
    uint32_t symbol = (uint32_t)ELF64_R_SYM(cursor_u64(&cursor));
    uint64_t addend = cursor_u64(&cursor);
    if (ARRAY_RESERVE(stubs->targets, stubs->target_capacity, stubs->target_count + 1) < 0 ||
        range_index_add(&reader->slots, slot, 1, (uint32_t)stubs->target_count) < 0)
      return;
    stubs->targets[stubs->target_count++] = (struct stub_target){symbol, addend};
  }
}

static void add_stub(struct plt_reader *reader, uint64_t start, uint64_t size, uint64_t slot) {
  const struct range *relocation = range_index_find(&reader->slots, slot);
  if (relocation)
    range_index_add(&reader->stubs->plt, start, size, relocation->value);
}

static bool skip_if(struct cursor *code, uint64_t value, size_t size) {
  struct cursor rest = *code;
  if (cursor_uint(&rest, size) != value)
    return false;
  *code = rest;
  return true;
}

static uint64_t sign_extend(uint64_t value, unsigned bits) {
  uint64_t sign = UINT64_C(1) << (bits - 1);
  return ((value & (2 * sign - 1)) ^ sign) - sign;
}

// Reads the distance that ends an instruction of the code from `start` at `address`.
static uint64_t x86_destination(struct cursor *code, unsigned size, const uint8_t *start,
                                uint64_t address) {
  uint64_t distance = sign_extend(cursor_uint(code, size), size * 8);
  return address + (uint64_t)(code->at - start) + distance;
}

// A stub takes 8 or 16 bytes, and linkers do not always record which.
static void read_x86_stubs(struct plt_reader *reader, const struct blob *bytes, uint64_t address) {
  for (size_t at = 0, size; at < bytes->size; at += size) {
    struct cursor code = blob_cursor(bytes, at);
    size = 16;
    bool has_landing_pad = skip_if(&code, X86_ENDBR64, 4);
    skip_if(&code, X86_BND_PREFIX, 1);
    if (skip_if(&code, X86_JUMP_THROUGH_MEMORY, 2)) {
      uint64_t slot = x86_destination(&code, 4, bytes->data, address);
      if (!has_landing_pad && !skip_if(&code, X86_PUSH, 1))
        size = 8;
      add_stub(reader, address + at, size, slot);
    } else if (skip_if(&code, X86_PUSH, 1)) { // the half that binds lazily, when there are two
      uint32_t relocation = cursor_u32(&code);
      if (relocation < reader->lazy_count)
        range_index_add(&reader->stubs->plt, address + at, size, relocation);
    }
  }
}

// A stub is [bti c;] adrp x16, page; ldr x17, [x16, offset]; add; [autia1716;] br x17.
static void read_arm64_stubs(struct plt_reader *reader, const struct blob *bytes,
                             uint64_t address) {
  for (size_t at = 0; at < bytes->size; at += 4) {
    struct cursor code = blob_cursor(bytes, at);
    size_t pad = skip_if(&code, ARM64_BTI_C, 4) ? 4 : 0;
    uint32_t adrp = cursor_u32(&code);
    uint32_t load = cursor_u32(&code);
    if ((adrp & 0x9f00001f) != 0x90000010 || (load & 0xffc003ff) != 0xf9400211)
      continue;
    uint64_t pages = sign_extend((adrp >> 3 & 0x1ffffc) | (adrp >> 29 & 3), 21);
    uint64_t slot = ((address + at + pad) & ~UINT64_C(0xfff)) + (pages << 12);
    cursor_take(&code, 4);
    size_t size = pad + (cursor_u32(&code) == 0xd61f0220 ? 16 : 20);
    add_stub(reader, address + at, size, slot + (load >> 10 & 0xfff) * 8);
    at += size - 4;
  }
}

// Relative relocations come first, can run to megabytes, and are never a stub's.
static uint64_t count_relative(struct elf_image *image) {
  uint64_t count;
  elf_file_dynamic_values(image->elf, &(uint64_t){DT_RELACOUNT}, 1, &count);
  return count;
}

void stubs_load_plt(struct stubs *stubs, struct elf_image *image) {
  if (!image || image->elf->word_bytes != 8 ||
      (image->elf->header.e_machine != EM_X86_64 && image->elf->header.e_machine != EM_AARCH64))
    return;
  struct plt_reader reader = {stubs};
  read_relocations(&reader, image, ".rela.plt", 0);
  reader.lazy_count = stubs->target_count;
  if (elf_image_section(image, ".plt.got") || elf_image_section(image, ".iplt"))
    read_relocations(&reader, image, ".rela.dyn", count_relative(image));
  static const char *const names[] = {".plt", ".plt.got", ".plt.sec", ".iplt"};
  for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
    const Elf64_Shdr *section = elf_image_section(image, names[i]);
    AUTO_BLOB struct blob code = {0};
    if (section && elf_image_load_section(image, section, &code) == 0)
      (image->elf->header.e_machine == EM_X86_64 ? read_x86_stubs : read_arm64_stubs)(
          &reader, &code, section->sh_addr);
  }
  range_index_free(&reader.slots);
}

// Where the code at `address` jumps at once, or 0.
static uint64_t read_jump(uint16_t machine, const struct blob *bytes, uint64_t address) {
  struct cursor code = blob_cursor(bytes, 0);
  if (machine == EM_X86_64) {
    skip_if(&code, X86_ENDBR64, 4);
    if (skip_if(&code, X86_SHORT_JUMP, 1))
      return x86_destination(&code, 1, bytes->data, address);
    return skip_if(&code, X86_JUMP, 1) ? x86_destination(&code, 4, bytes->data, address) : 0;
  }
  address += skip_if(&code, ARM64_BTI_C, 4) ? 4 : 0;
  uint32_t branch = cursor_u32(&code);
  return machine == EM_AARCH64 && branch >> 26 == 5 ? address + sign_extend(branch, 26) * 4 : 0;
}

void stubs_load_jumps(struct stubs *stubs, struct elf_image *image,
                      const struct symbol_table *dynamic) {
  for (uint32_t i = 1; i < MIN(symbol_table_count(dynamic), VDSO_SYMBOLS); i++) {
    struct symbol symbol = symbol_table_get(dynamic, i);
    AUTO_BLOB struct blob code = {0};
    if (symbol.type != STT_FUNC || symbol.binding != STB_GLOBAL || !symbol.size ||
        symbol.size > JUMP_FUNCTION_BYTES ||
        elf_image_load_address(image, symbol.start, symbol.size, &code) < 0)
      continue;
    uint64_t destination = read_jump(image->elf->header.e_machine, &code, symbol.start);
    if (destination)
      range_index_add(&stubs->jump_targets, destination, 1, i);
  }
}

void stubs_free(struct stubs *stubs) {
  range_index_free(&stubs->plt);
  range_index_free(&stubs->jump_targets);
  free(stubs->targets);
}

bool stubs_find_plt(struct stubs *stubs, uint64_t address, struct stub_target *target) {
  const struct range *stub = range_index_find(&stubs->plt, address);
  if (stub)
    *target = stubs->targets[stub->value];
  return stub != NULL;
}

uint32_t stubs_find_jump(struct stubs *stubs, uint64_t start) {
  const struct range *jump = range_index_find(&stubs->jump_targets, start);
  return jump ? jump->value : 0;
}
