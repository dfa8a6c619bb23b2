#include "fuzz/unwind/module.h"

#include "fuzz/input.h"
#include "unwind/arch.h"
#include <elf.h>
#include <zlib.h>

static void pad_to(struct buffer *out, size_t size) {
  size_t missing = size - out->size;
  memset(buffer_reserve(out, missing + 1), 0, missing);
  out->size = size;
}

static void append_rules(struct buffer *out, const struct module_parts *parts) {
  size_t size = cursor_left(&parts->rules);
  if (parts->section == MODULE_COMPRESSED_DEBUG_FRAME) {
    buffer_append(out, &(Elf64_Chdr){ELFCOMPRESS_ZLIB, .ch_size = size}, sizeof(Elf64_Chdr));
  } else if (parts->section == MODULE_ZDEBUG_FRAME) {
    buffer_append_text(out, "ZLIB");
    buffer_append(out, &(uint64_t){__builtin_bswap64(size)}, sizeof(uint64_t));
  } else {
    buffer_append(out, parts->rules.at, size);
    return;
  }
  uLongf room = compressBound(size);
  if (compress2(buffer_reserve(out, room), &room, parts->rules.at, size, Z_NO_COMPRESSION) != Z_OK)
    abort();
  out->size += room;
}

struct test_module test_module_open(const struct module_parts *parts) {
  static const char *const names[MODULE_SECTION_COUNT] = {
      ".eh_frame", ".debug_frame", ".debug_frame", ".zdebug_frame", ".gopclntab"};
  size_t code_size = MIN(cursor_left(&parts->code), MODULE_MOST_CODE_BYTES);
  size_t index_size = MIN(cursor_left(&parts->index), MODULE_MOST_INDEX_BYTES);
  AUTO_BUFFER struct buffer file = {0};
  pad_to(&file, MODULE_CODE);
  buffer_append(&file, parts->code.at, code_size);
  pad_to(&file, MODULE_INDEX);
  buffer_append(&file, parts->index.at, index_size);
  pad_to(&file, MODULE_RULES);
  append_rules(&file, parts);

  struct headers {
    Elf64_Ehdr file;
    Elf64_Phdr segments[3];
    Elf64_Shdr sections[3];
    char names[32];
  } headers = {
      .file = {.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
               .e_type = parts->is_program ? ET_EXEC : ET_DYN,
               .e_machine = ARCH_ELF_MACHINE,
               .e_version = EV_CURRENT,
               .e_entry = MODULE_CODE,
               .e_phoff = offsetof(struct headers, segments),
               .e_shoff = offsetof(struct headers, sections),
               .e_ehsize = sizeof(Elf64_Ehdr),
               .e_phentsize = sizeof(Elf64_Phdr),
               .e_phnum = 3,
               .e_shentsize = sizeof(Elf64_Shdr),
               .e_shnum = 3,
               .e_shstrndx = 2},
      .segments = {{PT_LOAD, PF_R | PF_X, MODULE_CODE, MODULE_CODE, 0, code_size, code_size},
                   {PT_LOAD, PF_R, MODULE_INDEX, MODULE_INDEX, 0, file.size - MODULE_INDEX,
                    file.size - MODULE_INDEX},
                   {PT_GNU_EH_FRAME, PF_R, MODULE_INDEX, MODULE_INDEX, 0, index_size, index_size}},
      .sections = {{0},
                   {1, SHT_PROGBITS,
                    parts->section == MODULE_COMPRESSED_DEBUG_FRAME ? SHF_COMPRESSED : 0,
                    MODULE_RULES, MODULE_RULES, file.size - MODULE_RULES},
                   {0, SHT_STRTAB, 0, 0, offsetof(struct headers, names), sizeof headers.names}},
  };
  memcpy(headers.names + 1, names[parts->section], strlen(names[parts->section]));
  memcpy(file.data, &headers, sizeof headers);
  struct test_module module = {input_file(file.data, file.size)};
  if (elf_file_open(module.fd, &module.file) < 0)
    abort();
  return module;
}

void test_module_close(struct test_module *module) {
  elf_file_free(module->file);
  close(module->fd);
}

static void append_u32(struct buffer *out, size_t value) {
  buffer_append(out, &(uint32_t){(uint32_t)value}, sizeof(uint32_t));
}

void eh_frame_append(struct buffer *out, struct cursor common, struct cursor own, uint32_t start,
                     uint32_t size, bool is_signal_frame) {
  // The alignments 1 and -8, the return address's register, and absolute 32-bit pointers.
  static const uint8_t fields[] = {0, 1, 0x78, ARCH_RETURN_ADDRESS, 1, 3};
  const char *version_and_augmentation = is_signal_frame ? "\1zRS" : "\1zR";
  size_t cie = out->size;
  append_u32(out, 4 + strlen(version_and_augmentation) + sizeof fields + cursor_left(&common));
  append_u32(out, 0);
  buffer_append_text(out, version_and_augmentation);
  buffer_append(out, fields, sizeof fields);
  buffer_append(out, common.at, cursor_left(&common));

  append_u32(out, 3 * 4 + 1 + cursor_left(&own));
  append_u32(out, out->size - cie);
  append_u32(out, start);
  append_u32(out, size);
  buffer_append_byte(out, 0);
  buffer_append(out, own.at, cursor_left(&own));
}
