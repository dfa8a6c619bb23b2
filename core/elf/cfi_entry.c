#include "elf/cfi_entry.h"

enum {
  // A 64-bit length and CIE pointer, two addresses, alignment and the size of the augmentation.
  ENTRY_HEADER_MAX_BYTES = 64
};

size_t cfi_pointer_size(uint8_t encoding) {
  static const uint8_t sizes[8] = {
      [POINTER_NATIVE] = 8, [POINTER_U16] = 2, [POINTER_U32] = 4, [POINTER_U64] = 8};
  return sizes[encoding & 7];
}

static uint64_t number_read(struct cursor *cursor, uint8_t encoding) {
  size_t size = cfi_pointer_size(encoding);
  if ((encoding & 7) == POINTER_ULEB128)
    return cursor_leb128(cursor, encoding & POINTER_SIGNED);
  if (size == 0) {
    cursor_fail(cursor);
    return 0;
  }
  uint64_t value = size == 4 ? cursor_u32(cursor) : cursor_uint(cursor, size);
  uint64_t sign = encoding & POINTER_SIGNED ? UINT64_C(1) << (size * 8 - 1) : 0;
  return (value ^ sign) - sign;
}

uint64_t cfi_pointer_read(struct cursor *cursor, uint8_t encoding, struct pointer_bases bases) {
  uint64_t value = 0;
  switch (encoding & POINTER_BASE_MASK) {
  case 0:
  case POINTER_FROM_TEXT: // the base is zero on every 64-bit Linux
    break;
  case POINTER_FROM_HERE:
    value = bases.here;
    break;
  case POINTER_FROM_DATA:
    value = bases.data;
    break;
  case POINTER_FROM_FUNCTION:
    value = bases.function;
    break;
  case POINTER_ALIGNED:
    cursor_take(cursor, -bases.here % 8);
    break;
  default:
    cursor_fail(cursor);
  }
  value += number_read(cursor, encoding);
  if (!(encoding & POINTER_INDIRECT))
    return value;
  struct elf_part part;
  if (!bases.file || !elf_file_part_at(bases.file, value, &part) ||
      block_cache_read(bases.blocks, &part.bytes, 0, &value, sizeof value).failed)
    cursor_fail(cursor);
  return value;
}

struct entry {
  struct cursor body; // as much as was read, from after the id
  uint64_t length, next_offset;
  uint64_t cie_offset;
  bool is_cie;
};

static bool entry_read(struct cfi_reader *reader, const struct cfi_section *section,
                       uint64_t offset, uint8_t *bytes, size_t size, struct entry *entry) {
  const struct file_range *range = &section->part.bytes;
  struct cursor cursor = block_cache_read_some(reader->blocks, range, offset, bytes, size);
  entry->length = cursor_u32(&cursor);
  bool is_wide = entry->length == UINT32_MAX;
  if (is_wide)
    entry->length = cursor_u64(&cursor);
  uint64_t id_offset = offset + (uint64_t)(cursor.at - bytes);
  if (cursor.failed || entry->length > range->size - id_offset)
    return false;
  entry->next_offset = id_offset + entry->length;
  entry->body = cursor_slice(&cursor, MIN(entry->length, cursor_left(&cursor)));
  bool has_wide_id = is_wide && section->is_debug_frame;
  uint64_t id = has_wide_id ? cursor_u64(&entry->body) : cursor_u32(&entry->body);
  entry->is_cie = id == (!section->is_debug_frame ? 0 : has_wide_id ? UINT64_MAX : UINT32_MAX);
  entry->cie_offset = section->is_debug_frame ? id : id_offset - id;
  return true;
}

static uint8_t encoding_in(const struct cfi_section *section, uint8_t encoding) {
  return section->is_32_bit && (encoding & 7) == POINTER_NATIVE ? encoding | POINTER_U32 : encoding;
}

// `address` is that of the first byte of `data`.
static bool cie_read_augmentation(const struct cfi_section *section, struct cie *cie,
                                  const char *letters, struct cursor data, uint64_t address) {
  const uint8_t *start = data.at;
  for (; *letters; letters++) {
    if (*letters == 'R') {
      cie->pointer_encoding = encoding_in(section, cursor_u8(&data));
    } else if (*letters == 'S') {
      cie->is_signal_frame = true;
    } else if (*letters == 'L') {
      cursor_u8(&data);
    } else if (*letters == 'P') {
      uint8_t encoding = encoding_in(section, cursor_u8(&data));
      struct pointer_bases bases = {.here = address + (uint64_t)(data.at - start)};
      if (encoding != POINTER_OMITTED)
        cfi_pointer_read(&data, encoding & (POINTER_INDIRECT - 1), bases);
    } else if (*letters != 'B' && *letters != 'G') {
      // The size of its data is unknown, so nothing after it can be found.
      cie->is_unusual = true;
      return !data.failed && !strchr(letters, 'R');
    }
  }
  return !data.failed;
}

static bool cie_load(struct cfi_reader *reader, const struct cfi_section *section,
                     uint64_t offset) {
  struct cie *cie = &reader->cie;
  uint64_t position = section->part.bytes.offset + offset;
  if (cie->serial == section->part.bytes.source->serial && cie->position == position)
    return true;
  *cie =
      (struct cie){.position = position, .pointer_encoding = encoding_in(section, POINTER_NATIVE)};
  struct entry entry;
  if (!entry_read(reader, section, offset, reader->bytes, LIMIT_UNWIND_CIE_BYTES, &entry) ||
      !entry.is_cie || entry.next_offset - offset > LIMIT_UNWIND_CIE_BYTES)
    return false;
  struct cursor *body = &entry.body;
  uint8_t version = cursor_u8(body);
  const char *augmentation = cursor_string(body);
  if (version != 1 && version != 3 && version != 4)
    return false;
  cie->is_unusual = version == 4 || (augmentation[0] && augmentation[0] != 'z');
  if (strncmp(augmentation, "eh", 2) == 0) {
    cursor_u64(body);
    augmentation += 2;
  }
  if (version == 4) {
    cie->pointer_encoding = cursor_u8(body) == 4 ? POINTER_U32 : POINTER_NATIVE;
    cie->segment_size = cursor_u8(body);
  }
  cie->code_alignment = cursor_varint(body);
  cie->data_alignment = cursor_sleb128(body);
  uint64_t return_register = version == 1 ? cursor_u8(body) : cursor_varint(body);
  cie->return_register = (uint8_t)MIN(return_register, UINT8_MAX);
  cie->has_augmentation_data = augmentation[0] == 'z';
  if (cie->has_augmentation_data) {
    uint64_t size = cursor_varint(body);
    uint64_t address = section->part.address + offset + (uint64_t)(body->at - reader->bytes);
    if (!cie_read_augmentation(section, cie, augmentation + 1, cursor_slice(body, size), address))
      return false;
  } else if (strcmp(augmentation, "S") == 0) {
    cie->is_signal_frame = true;
  } else if (augmentation[0]) {
    return false;
  }
  if (body->failed)
    return false;
  cie->program = *body;
  cie->serial = section->part.bytes.source->serial;
  return true;
}

enum cfi_entry_kind cfi_entry_read(struct cfi_reader *reader, const struct cfi_section *section,
                                   uint64_t offset, struct fde *fde) {
  uint8_t bytes[ENTRY_HEADER_MAX_BYTES];
  struct entry entry;
  if (!entry_read(reader, section, offset, bytes, sizeof bytes, &entry))
    return CFI_ENTRY_BAD;
  fde->next_offset = entry.next_offset;
  if (entry.length == 0)
    return CFI_ENTRY_END;
  struct cursor *body = &entry.body;
  if (body->failed)
    return CFI_ENTRY_BAD;
  if (entry.is_cie)
    return CFI_ENTRY_OTHER;
  if (!cie_load(reader, section, entry.cie_offset))
    return CFI_ENTRY_UNREADABLE;
  const struct cie *cie = &reader->cie;
  cursor_take(body, cie->segment_size);
  struct pointer_bases bases = {
      .here = section->part.address + offset + (uint64_t)(body->at - bytes),
      .file = section->file,
      .blocks = reader->blocks,
  };
  fde->start = cfi_pointer_read(body, cie->pointer_encoding, bases);
  fde->end = fde->start + number_read(body, cie->pointer_encoding);
  uint64_t skipped = cie->has_augmentation_data ? cursor_varint(body) : 0;
  fde->program_offset = offset + (uint64_t)(body->at - bytes);
  if (body->failed || skipped > fde->next_offset - fde->program_offset)
    return CFI_ENTRY_UNREADABLE;
  fde->program_offset += skipped;
  return CFI_ENTRY_FDE;
}
