#include "bridges/llvm/padding.h"

#include "base/cursor.h"

enum {
  GAP_BYTES = 4
};

static bool is_cie(struct cursor frames, size_t offset) {
  cursor_take(&frames, offset);
  struct cursor entry = cursor_slice(&frames, cursor_u32(&frames));
  uint32_t id = cursor_u32(&entry);
  uint8_t version = cursor_u8(&entry);
  return !id && (version == 1 || version == 3);
}

// With its length field. 0 unless a CIE is there, or an FDE that leads to one.
static size_t entry_size(struct cursor frames, size_t offset) {
  struct cursor rest = frames;
  cursor_take(&rest, offset);
  uint32_t length = cursor_u32(&rest);
  struct cursor entry = cursor_slice(&rest, length);
  uint32_t distance = cursor_u32(&entry);
  if (entry.failed || !is_cie(frames, distance ? offset + 4 - distance : offset))
    return 0;
  return sizeof length + length;
}

bool padding_absorb(uint8_t *frames, size_t size) {
  struct cursor all = cursor_make(frames, size);
  bool has_changed = false;
  for (size_t at = 0, step; (step = entry_size(all, at)); at += step) {
    if (entry_size(all, at + step) || !entry_size(all, at + step + GAP_BYTES))
      continue;
    memset(frames + at + step, 0, GAP_BYTES); // DW_CFA_nop
    step += GAP_BYTES;
    uint32_t length = (uint32_t)(step - sizeof length);
    memcpy(frames + at, &length, sizeof length);
    has_changed = true;
  }
  return has_changed;
}
