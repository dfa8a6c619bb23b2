#include "jit/small_got.h"

#include "base/table.h"
#include "jit/object_file.h"
#include <errno.h>

enum {
  MAX_SLOTS = 4096,  // that the 12 bits of a load can number
  ADRP_BYTES = 4096, // code counts the slots from an address that adrp gives
  SLOT_SHIFT = 10,   // of those bits
};

struct got {
  struct object object;
  uint32_t start_symbol;  // the index that the table's own symbol will have
  struct table by_target; // slots, counted from 1
  struct buffer slots;    // the Elf64_Rela that fills each
};

static void got_free(struct got *got) {
  object_close(&got->object);
  table_free(&got->by_target);
  buffer_free(&got->slots);
}

static bool needs_slot(const Elf64_Rela *entry) {
  return ELF64_R_TYPE(entry->r_info) == R_AARCH64_LD64_GOTPAGE_LO15 ||
         ELF64_R_TYPE(entry->r_info) == R_AARCH64_GOT_LD_PREL19;
}

static uint64_t target_of(const Elf64_Rela *entry) {
  return ELF64_R_SYM(entry->r_info) << 32 | (uint32_t)entry->r_addend;
}

static bool entry_next(struct cursor *entries, Elf64_Rela *entry) {
  const uint8_t *bytes = cursor_take(entries, sizeof *entry);
  if (bytes)
    memcpy(entry, bytes, sizeof *entry);
  return bytes != NULL;
}

static void slots_assign(struct got *got, const Elf64_Shdr *relocations) {
  struct cursor entries = object_contents(&got->object, relocations);
  for (Elf64_Rela entry; entry_next(&entries, &entry);) {
    if (!needs_slot(&entry) || table_get(&got->by_target, target_of(&entry)))
      continue;
    size_t slot = got->by_target.count;
    got->slots.failed |= table_put(&got->by_target, target_of(&entry), (void *)(slot + 1)) < 0;
    entry.r_offset = slot * sizeof(uint64_t);
    entry.r_info = ELF64_R_INFO(ELF64_R_SYM(entry.r_info), R_AARCH64_ABS64);
    buffer_append(&got->slots, &entry, sizeof entry);
  }
}

static bool refers_to_start(const struct got *got, const Elf64_Rela *entry) {
  const Elf64_Shdr *table = object_section(&got->object, got->object.symbols);
  Elf64_Sym symbol;
  object_read(&got->object, table->sh_offset + ELF64_R_SYM(entry->r_info) * sizeof symbol, &symbol,
              sizeof symbol);
  return strcmp(object_string(&got->object, table->sh_link, symbol.st_name),
                "_GLOBAL_OFFSET_TABLE_") == 0;
}

// Returns false if that leaves the linker nothing to do for the entry.
static bool entry_redirect(struct got *got, Elf64_Rela *entry, uint64_t code_offset) {
  uint64_t type = ELF64_R_TYPE(entry->r_info);
  uint64_t slot = (uintptr_t)table_get(&got->by_target, target_of(entry)) - 1;
  if (type == R_AARCH64_LD64_GOTPAGE_LO15) {
    uint32_t load;
    object_read(&got->object, code_offset + entry->r_offset, &load, sizeof load);
    load |= (uint32_t)slot << SLOT_SHIFT;
    object_write(&got->object, code_offset + entry->r_offset, &load, sizeof load);
    return false;
  }
  if (type == R_AARCH64_GOT_LD_PREL19) {
    entry->r_info = ELF64_R_INFO(got->start_symbol, R_AARCH64_LD_PREL_LO19);
    entry->r_addend = (int64_t)(slot * sizeof(uint64_t));
  } else if (refers_to_start(got, entry)) {
    entry->r_info = ELF64_R_INFO(got->start_symbol, type);
  }
  return true;
}

static void entries_redirect(struct got *got, Elf64_Shdr *relocations) {
  uint64_t code_offset = object_section(&got->object, relocations->sh_info)->sh_offset;
  struct cursor entries = object_contents(&got->object, relocations);
  relocations->sh_size = 0;
  for (Elf64_Rela entry; entry_next(&entries, &entry);) {
    if (entry_redirect(got, &entry, code_offset)) {
      object_write(&got->object, relocations->sh_offset + relocations->sh_size, &entry,
                   sizeof entry);
      relocations->sh_size += sizeof entry;
    }
  }
}

// Returns false if the object has too many sections.
static bool sections_add(struct got *got) {
  static const uint64_t zeros[MAX_SLOTS];
  uint32_t table = object_add_section(
      &got->object, ".sonde.got",
      (Elf64_Shdr){.sh_type = SHT_PROGBITS, .sh_flags = SHF_ALLOC, .sh_addralign = ADRP_BYTES});
  uint32_t relocations = object_add_section(&got->object, ".rela.sonde.got",
                                            (Elf64_Shdr){.sh_type = SHT_RELA,
                                                         .sh_link = got->object.symbols,
                                                         .sh_info = table,
                                                         .sh_addralign = sizeof(uint64_t),
                                                         .sh_entsize = sizeof(Elf64_Rela)});
  if (!relocations)
    return false;
  object_extend_section(&got->object, table, zeros, got->by_target.count * sizeof *zeros);
  object_extend_section(&got->object, relocations, got->slots.data, got->slots.size);
  Elf64_Sym start = {.st_info = ELF64_ST_INFO(STB_LOCAL, STT_SECTION), .st_shndx = (uint16_t)table};
  got->start_symbol =
      (uint32_t)(object_section(&got->object, got->object.symbols)->sh_size / sizeof start);
  object_extend_section(&got->object, got->object.symbols, &start, sizeof start);
  return true;
}

int small_got_add(struct buffer *file) {
  CLEANUP(got_free) struct got got = {object_open(file)};
  struct object *object = &got.object;
  uint32_t count =
      object->symbols && object->header.e_machine == EM_AARCH64 ? object->header.e_shnum : 0;
  for (uint32_t i = 0; i < count; i++)
    if (object_section(object, i)->sh_type == SHT_RELA)
      slots_assign(&got, object_section(object, i));
  bool has_table = got.by_target.count && got.by_target.count <= MAX_SLOTS && sections_add(&got);
  for (uint32_t i = 0; has_table && i < count; i++)
    if (object_section(object, i)->sh_type == SHT_RELA)
      entries_redirect(&got, object_section(object, i));
  if (has_table)
    object_store_headers(object);
  return file->failed || got.slots.failed ? -ENOMEM : has_table;
}
