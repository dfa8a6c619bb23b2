#include "symbols/function_ranges.h"
#include "symbols/debug_section.h"
#include <dwarf.h>

// Bytes that contain pointers, with what it takes to decode them.
struct frame_section {
  const struct blob *bytes;
  uint64_t address;
  size_t word_bytes;
  bool is_eh_frame;
};

struct frame_entry {
  struct cursor body; // after the id
  bool is_common;     // a CIE
  uint64_t common_offset;
};

static uint64_t read_value(struct cursor *cursor, uint8_t encoding, size_t word_bytes) {
  switch (encoding & 0x0f) {
  case DW_EH_PE_absptr:
    return cursor_uint(cursor, word_bytes);
  case DW_EH_PE_uleb128:
    return cursor_varint(cursor);
  case DW_EH_PE_sleb128:
    return (uint64_t)cursor_sleb128(cursor);
  case DW_EH_PE_udata2:
    return cursor_u16(cursor);
  case DW_EH_PE_sdata2:
    return (uint64_t)(int16_t)cursor_u16(cursor);
  case DW_EH_PE_udata4:
    return cursor_u32(cursor);
  case DW_EH_PE_sdata4:
    return (uint64_t)(int32_t)cursor_u32(cursor);
  case DW_EH_PE_udata8:
  case DW_EH_PE_sdata8:
    return cursor_u64(cursor);
  default:
    cursor_fail(cursor);
    return 0;
  }
}

static uint64_t read_pointer(const struct frame_section *section, struct cursor *cursor,
                             uint8_t encoding) {
  uint64_t here = section->address + (uint64_t)(cursor->at - section->bytes->data);
  uint64_t value = read_value(cursor, encoding, section->word_bytes);
  if ((encoding & 0xf0) == DW_EH_PE_pcrel)
    return here + value;
  if (encoding & 0xf0)
    cursor_fail(cursor);
  return value;
}

static bool next_entry(const struct frame_section *section, struct cursor *cursor,
                       struct frame_entry *entry) {
  uint64_t length = cursor_u32(cursor);
  bool is_wide = length == UINT32_MAX;
  if (is_wide)
    length = cursor_u64(cursor);
  entry->body = cursor_slice(cursor, length);
  if (!length || cursor->failed)
    return false;
  uint64_t id_offset = (uint64_t)(entry->body.at - section->bytes->data);
  uint64_t id = cursor_uint(&entry->body, is_wide && !section->is_eh_frame ? 8 : 4);
  entry->is_common = section->is_eh_frame ? id == 0 : id == (is_wide ? UINT64_MAX : UINT32_MAX);
  entry->common_offset = section->is_eh_frame ? id_offset - id : id;
  return true;
}

// How the functions of the CIE at `offset` write their addresses.
static uint8_t read_encoding(const struct frame_section *section, uint64_t offset) {
  struct cursor cursor = blob_cursor(section->bytes, offset);
  struct frame_entry entry;
  if (!next_entry(section, &cursor, &entry) || !entry.is_common)
    return DW_EH_PE_omit;
  // Only the start matters, and every function may come back here.
  struct cursor body = cursor_slice(&entry.body, MIN(cursor_left(&entry.body), 128));
  uint8_t version = cursor_u8(&body);
  const char *augmentation = cursor_string(&body);
  if (augmentation[0] != 'z')
    return DW_EH_PE_absptr;
  cursor_take(&body, version >= 4 ? 2 : 0); // address and segment sizes
  cursor_varint(&body);                     // code alignment
  cursor_sleb128(&body);                    // data alignment
  read_value(&body, version == 1 ? DW_EH_PE_absptr : DW_EH_PE_uleb128, 1); // return register
  cursor_varint(&body);                                                    // augmentation size
  for (const char *letter = augmentation + 1; *letter; letter++) {
    if (*letter == 'R')
      return cursor_u8(&body);
    if (*letter == 'P')
      read_value(&body, cursor_u8(&body), section->word_bytes);
    else if (*letter == 'L')
      cursor_u8(&body);
  }
  return DW_EH_PE_absptr;
}

static void add_ranges(const struct frame_section *section, struct range_index *index) {
  struct cursor cursor = blob_cursor(section->bytes, 0);
  uint64_t known_offset = UINT64_MAX;
  uint8_t encoding = DW_EH_PE_omit;
  for (struct frame_entry entry; next_entry(section, &cursor, &entry);) {
    if (entry.is_common)
      continue;
    if (entry.common_offset != known_offset) {
      known_offset = entry.common_offset;
      encoding = read_encoding(section, known_offset);
    }
    uint64_t start = read_pointer(section, &entry.body, encoding);
    uint64_t size = read_value(&entry.body, encoding, section->word_bytes);
    // Linkers move the entries of discarded functions to address 0.
    if (!entry.body.failed && start && size && range_index_add(index, start, size, 0) < 0)
      return;
  }
}

// With no section headers the size is unknown, but a zero length ends the entries.
static void load_through_header(struct function_ranges *ranges, struct elf_image *image) {
  const Elf64_Phdr *segment = elf_image_segment(image, PT_GNU_EH_FRAME);
  AUTO_BLOB struct blob header = {0};
  if (!segment || elf_image_load(image, segment->p_offset, MIN(segment->p_filesz, 16), &header) < 0)
    return;
  struct frame_section section = {&header, segment->p_vaddr, image->word_bytes};
  struct cursor cursor = blob_cursor(&header, 1);
  uint8_t encoding = (uint8_t)cursor_uint(&cursor, 3);
  if (cursor.failed)
    return;
  ranges->eh_frame_address = read_pointer(&section, &cursor, encoding);
  if (!cursor.failed)
    elf_image_load_address(image, ranges->eh_frame_address, UINT64_MAX, &ranges->eh_frame);
}

void function_ranges_load(struct function_ranges *ranges, struct elf_image *image,
                          struct elf_image *debug_image) {
  const Elf64_Shdr *section = elf_image_section(image, ".eh_frame");
  if (section) {
    ranges->eh_frame_address = section->sh_addr;
    elf_image_load_section(image, section, &ranges->eh_frame);
  } else {
    load_through_header(ranges, image);
  }
  struct elf_image *images[] = {image, debug_image};
  for (size_t i = 0; i < ARRAY_SIZE(images); i++) {
    if (!images[i])
      continue;
    ranges->word_bytes = images[i]->word_bytes;
    if (!ranges->debug_frame.size)
      debug_section_load(images[i], "frame", &ranges->debug_frame);
  }
}

void function_ranges_free(struct function_ranges *ranges) {
  blob_free(&ranges->eh_frame);
  blob_free(&ranges->debug_frame);
  range_index_free(&ranges->index);
}

const struct range *function_ranges_nearest(struct function_ranges *ranges, uint64_t address) {
  if (ranges->eh_frame.data || ranges->debug_frame.data) {
    size_t word = ranges->word_bytes;
    add_ranges(&(struct frame_section){&ranges->eh_frame, ranges->eh_frame_address, word, true},
               &ranges->index);
    add_ranges(&(struct frame_section){&ranges->debug_frame, 0, word, false}, &ranges->index);
    blob_free(&ranges->eh_frame);
    blob_free(&ranges->debug_frame);
  }
  const struct range *holder = range_index_find(&ranges->index, address);
  struct range_walk walk = range_index_walk(&ranges->index, address);
  return holder ? holder : range_walk_next(&walk);
}
