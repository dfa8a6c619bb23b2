#include "backends/probe/setjmps.h"

#include "elf/symbols.h"
#include <errno.h>

enum {
  RELOCATIONS_AT_ONCE = 512,
  NAME_BYTES = 16,
  STUB_BYTES = 16,
};

static const char *const names[] = {"setjmp", "_setjmp", "sigsetjmp", "__sigsetjmp", "getcontext"};

static void setjmp_add(struct code_file *file, uint64_t address) {
  if (address && file->setjmp_count < ARRAY_SIZE(file->setjmps))
    file->setjmps[file->setjmp_count++] = address;
}

static bool is_setjmp(const struct elf_symbols *symbols, uint64_t number) {
  Elf64_Sym symbol;
  char name[NAME_BYTES + 1] = "";
  if (file_range_read(&symbols->entries, number * sizeof symbol, &symbol, sizeof symbol) < 0 ||
      symbol.st_name >= symbols->names.size ||
      file_range_read(&symbols->names, symbol.st_name, name,
                      MIN(symbols->names.size - symbol.st_name, (uint64_t)NAME_BYTES)) < 0)
    return false;
  for (size_t i = 0; i < ARRAY_SIZE(names); i++)
    if (strcmp(name, names[i]) == 0)
      return true;
  return false;
}

static void find_slots(struct code_file *file, const struct elf_symbols *symbols,
                       const struct file_range *bytes) {
  Elf64_Rela all[RELOCATIONS_AT_ONCE];
  for (uint64_t done = 0; done < bytes->size; done += sizeof all) {
    size_t count = MIN(bytes->size - done, (uint64_t)sizeof all) / sizeof *all;
    if (file_range_read(bytes, done, all, count * sizeof *all) < 0)
      return;
    for (const Elf64_Rela *each = all; each < all + count; each++)
      if ((ELF64_R_TYPE(each->r_info) == R_X86_64_JUMP_SLOT ||
           ELF64_R_TYPE(each->r_info) == R_X86_64_GLOB_DAT) &&
          is_setjmp(symbols, ELF64_R_SYM(each->r_info)))
        setjmp_add(file, each->r_offset);
  }
}

static void find_definitions(struct code_file *file, const struct elf_file *elf, uint32_t type) {
  Elf64_Sym found[ARRAY_SIZE(names)] = {0};
  uint64_t position = 0;
  while (elf &&
         elf_symbols_find(elf, type, names, ARRAY_SIZE(names), &position, found) == -EINPROGRESS)
    continue;
  for (size_t i = 0; i < ARRAY_SIZE(names); i++)
    setjmp_add(file, found[i].st_value);
}

static void find_setjmps(struct code_file *file) {
  const struct elf_file *elf = file->elf;
  struct elf_symbols symbols;
  file->has_sought_setjmps = true;
  find_definitions(file, elf, SHT_SYMTAB);
  find_definitions(file, file->debug_elf, SHT_SYMTAB);
  find_definitions(file, elf, SHT_DYNSYM);
  if (elf_symbols_open(elf, SHT_DYNSYM, &symbols) < 0)
    return;
  for (size_t i = 0; i < elf->section_count; i++)
    if (elf->sections[i].sh_type == SHT_RELA) {
      struct elf_part part = elf_section_part(elf, &elf->sections[i]);
      find_slots(file, &symbols, &part.bytes);
    }
}

// The slot that a stub jumps through, or 0.
static uint64_t read_stub(const struct code_file *file, uint64_t address) {
  uint8_t bytes[STUB_BYTES] = {0};
  struct elf_part part;
  if (!elf_file_part_at(file->elf, address, &part) ||
      file_range_read(&part.bytes, 0, bytes, MIN(part.bytes.size, (uint64_t)sizeof bytes)) < 0)
    return 0;
  size_t skipped = memcmp(bytes, "\xf3\x0f\x1e\xfa", 4) == 0 ? 4 : 0; // endbr64
  struct instruction jump = arch_decode(cursor_make(bytes + skipped, sizeof bytes - skipped));
  return jump.operation == OPERATION_JUMP_IMPORTED ? target_of(address + skipped, jump) : 0;
}

bool part_calls_setjmp(struct code_file *file, const struct code_part *part) {
  if (!file->has_sought_setjmps)
    find_setjmps(file);
  for (uint64_t at = part->bounds.start; file->setjmp_count && at < part->bounds.end; at++) {
    if (!(part_marks(part, at) & (MARK_PROVEN | MARK_PRESUMED)))
      continue;
    struct instruction call = part_decode(part, at);
    uint64_t target = target_of(at, call);
    uint64_t slot = call.operation == OPERATION_CALL ? read_stub(file, target) : 0;
    for (size_t i = 0; instruction_is_call(call) && i < file->setjmp_count; i++)
      if (file->setjmps[i] == target || file->setjmps[i] == slot)
        return true;
  }
  return false;
}
