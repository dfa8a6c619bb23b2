#include "backends/jit/executor/eh_frame.h"

#include "base/array.h"
#include <errno.h>

// DW_EH_PE_ values.
enum {
  FORMAT_MASK = 0x0f,
  BASE_MASK = 0x70,
  FROM_HERE = 0x10,
  INDIRECT = 0x80,
};

static uint64_t value_read(struct cursor *cursor, uint8_t encoding) {
  switch (encoding & FORMAT_MASK) {
  case 0x00:
  case 0x04:
  case 0x0c:
    return cursor_u64(cursor);
  case 0x02:
    return cursor_u16(cursor);
  case 0x03:
    return cursor_u32(cursor);
  case 0x0a:
    return (uint64_t)(int16_t)cursor_u16(cursor);
  case 0x0b:
    return (uint64_t)(int32_t)cursor_u32(cursor);
  default:
    cursor_fail(cursor);
    return 0;
  }
}

// Reads the CIE at the cursor for the encoding of its FDEs' addresses.
static bool cie_read(struct cursor at, uint8_t *encoding) {
  struct cursor cie = cursor_slice(&at, cursor_u32(&at));
  uint32_t id = cursor_u32(&cie);
  uint8_t version = cursor_u8(&cie);
  const char *letters = cursor_string(&cie);
  cursor_varint(&cie);
  cursor_sleb128(&cie);
  if (version == 1)
    cursor_u8(&cie);
  else
    cursor_varint(&cie);
  *encoding = 0;
  if (id || (version != 1 && version != 3) || letters[0] != 'z')
    return !id && (version == 1 || version == 3) && !letters[0] && !cie.failed;
  struct cursor data = cursor_slice(&cie, cursor_varint(&cie));
  while (*++letters) {
    if (*letters == 'R')
      *encoding = cursor_u8(&data);
    else if (*letters == 'P')
      value_read(&data, cursor_u8(&data));
    else if (*letters == 'L')
      cursor_u8(&data);
    else if (!strchr("SBG", *letters))
      return false;
  }
  return !data.failed && !(*encoding & (INDIRECT | BASE_MASK) & ~FROM_HERE);
}

int eh_frame_read(struct cursor bytes, uint64_t address, struct eh_frame *section,
                  struct error *error) {
  for (struct cursor rest = bytes; cursor_left(&rest);) {
    size_t offset = (size_t)(rest.at - bytes.at);
    uint32_t length = cursor_u32(&rest);
    section->is_terminated = !length && !rest.failed;
    if (section->is_terminated)
      break;
    struct cursor entry = cursor_slice(&rest, length), cie = bytes;
    uint32_t distance = cursor_u32(&entry);
    cursor_take(&cie, distance ? offset + 4 - distance : offset);
    uint8_t encoding;
    if (entry.failed || !cie_read(cie, &encoding))
      return ERROR(error, -EINVAL, "the EH frame entry at offset %zu is malformed", offset);
    if (!distance)
      continue;
    uint64_t start = value_read(&entry, encoding), size = value_read(&entry, encoding);
    if (entry.failed)
      return ERROR(error, -EINVAL, "the EH frame entry at offset %zu has no valid range", offset);
    // A linker leaves 0 for a function that it has dropped.
    if (!start || !size)
      continue;
    if (ARRAY_RESERVE(section->functions, section->capacity, section->count + 1) < 0)
      return ERROR(error, -ENOMEM, "the executor has no memory left for EH frames");
    section->functions[section->count++] = (struct eh_function){
        start + (encoding & FROM_HERE ? address + offset + 8 : 0), size, address + offset};
  }
  return 0;
}
