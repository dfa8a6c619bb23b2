#include "bridges/llvm/padding.h"

#include "elf/cfi_entry.h"

enum {
  GAP_BYTES = 4
};

// With its length field. 0 unless a CIE is there, or an FDE that leads to one.
static size_t entry_size(const struct cfi_section *frames, size_t offset) {
  struct cfi_reader reader = {0};
  struct fde fde;
  enum cfi_entry_kind kind = cfi_entry_read(&reader, frames, offset, &fde);
  return kind == CFI_ENTRY_FDE || kind == CFI_ENTRY_OTHER ? fde.next_offset - offset : 0;
}

bool padding_absorb(uint8_t *frames, size_t size) {
  struct memory_source memory = memory_source_make(frames, size);
  struct cfi_section all = {.part.bytes = {&memory.source, 0, size}};
  bool has_changed = false;
  for (size_t at = 0, step; (step = entry_size(&all, at)); at += step) {
    if (entry_size(&all, at + step) || !entry_size(&all, at + step + GAP_BYTES))
      continue;
    memset(frames + at + step, 0, GAP_BYTES); // DW_CFA_nop
    step += GAP_BYTES;
    uint32_t length = (uint32_t)(step - sizeof length);
    memcpy(frames + at, &length, sizeof length);
    has_changed = true;
  }
  return has_changed;
}
