#include "backends/probe/references.h"

#include "elf/symbols.h"
#include "unwind/instruction.h"
#include <errno.h>

enum {
  SCAN_BYTES = 256 * KIB,
  MARGIN_BYTES = 8, // of the next piece, for what starts in this one
  SHORT_JUMP_BYTES = 130,
  X86_CALL = 0xe8,
};

struct piece {
  const uint8_t *bytes;
  size_t size; // without the margin
  uint64_t address;
  bool is_code, is_relocated;
  uint64_t offset;
  const struct file_range *exports;
};

static uint32_t word_at(const uint8_t *bytes) {
  uint32_t word;
  memcpy(&word, bytes, sizeof word);
  return word;
}

static void call_add(struct references *references, uint64_t after) {
  if (references->count < ARRAY_SIZE(references->returns))
    references->returns[references->count++] = after;
  else
    references->has_more = true;
}

static void search_aarch64(struct piece piece, uint64_t address, struct references *references) {
  for (size_t i = 0; i < piece.size; i += 4)
    if (word_at(piece.bytes + i) == (0x94000000 | ((address - piece.address - i) >> 2 & 0x3ffffff)))
      call_add(references, piece.address + i + 4);
}

// A pointer, a relocation, a dynamic symbol, or an operand in code that is not relocated.
static void search_addresses(struct piece piece, uint64_t address, struct references *references) {
  size_t step = piece.is_relocated ? 8 : 1;
  for (size_t i = -piece.address % step; i < piece.size; i += step)
    if (UNLIKELY(word_at(piece.bytes + i) == (uint32_t)address) &&
        (!piece.is_relocated || word_at(piece.bytes + i + 4) == address >> 32)) {
      bool is_export = piece.offset + i - piece.exports->offset < piece.exports->size;
      references->is_exported |= is_export;
      references->has_others |= !is_export;
    }
}

static void search_x86(struct piece piece, uint64_t address, struct references *references) {
  search_addresses(piece, address, references);
  for (size_t i = 0; piece.is_code && i < piece.size; i++) {
    const uint8_t *at = piece.bytes + i;
    uint64_t distance = address - piece.address - i;
    if (UNLIKELY(word_at(at + 1) == (uint32_t)(distance - ARCH_DIRECT_CALL_BYTES))) {
      if (*at == X86_CALL)
        call_add(references, piece.address + i + ARCH_DIRECT_CALL_BYTES);
      else if (word_at(at + 1) || (*at && !(i && memcmp(at - 1, "\x1f\x80", 2) == 0))) // or padding
        references->has_others = true;
    }
    if (UNLIKELY(distance + SHORT_JUMP_BYTES < UINT64_C(2) * SHORT_JUMP_BYTES))
      references->has_others |= (*at == 0xeb || *at >> 4 == 7) && at[1] == (uint8_t)(distance - 2);
  }
}

int references_find(struct code_file *file, uint64_t address, bool stops_at_others,
                    struct references *references, uint64_t *read_bytes) {
  AUTO_FREE uint8_t *bytes = malloc(SCAN_BYTES + MARGIN_BYTES);
  struct elf_symbols exports = {0};
  elf_symbols_open(file->elf, SHT_DYNSYM, &exports);
  // AArch64 builds addresses in steps.
  *references = (struct references){.has_others = ARCH_HAS_LINK_REGISTER};
  for (size_t i = 0; i < file->elf->segment_count; i++) {
    const Elf64_Phdr *segment = &file->elf->segments[i];
    bool is_code = segment->p_flags & PF_X;
    struct elf_part part = elf_segment_part(file->elf, segment->p_type == PT_LOAD ? segment : NULL);
    for (uint64_t done = 0; done < part.bytes.size &&
                            (stops_at_others ? !references->has_others && !references->is_exported
                                             : !references->has_others || is_code);
         done += SCAN_BYTES) {
      size_t size = MIN(part.bytes.size - done, (uint64_t)SCAN_BYTES + MARGIN_BYTES);
      if (!bytes || file_range_read(&part.bytes, done, bytes, size) < 0)
        return -EIO;
      memset(bytes + size, 0, MIN(SCAN_BYTES + MARGIN_BYTES - size, (size_t)MARGIN_BYTES));
      *read_bytes += size;
      (ARCH_HAS_LINK_REGISTER ? search_aarch64 : search_x86)(
          (struct piece){bytes, MIN(size, (size_t)SCAN_BYTES), part.address + done, is_code,
                         file->elf->header.e_type == ET_DYN, part.bytes.offset + done,
                         &exports.entries},
          address, references);
    }
  }
  return 0;
}
