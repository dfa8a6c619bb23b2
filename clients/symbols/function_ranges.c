#include "symbols/function_ranges.h"
#include "elf/cfi_entry.h"
#include "symbols/debug_section.h"

static void add_ranges(struct function_ranges *ranges, struct blob *bytes, uint64_t address) {
  struct memory_source memory = memory_source_make(bytes->data, bytes->size);
  struct cfi_section section = {NULL,
                                {{&memory.source, 0, bytes->size}, address},
                                bytes == &ranges->debug_frame,
                                ranges->is_32_bit};
  struct cfi_reader reader = {0};
  for (struct fde fde = {0};;) {
    enum cfi_entry_kind kind = cfi_entry_read(&reader, &section, fde.next_offset, &fde);
    // Linkers move the entries of discarded functions to address 0.
    bool is_live = kind == CFI_ENTRY_FDE && fde.start && fde.end > fde.start;
    if (kind == CFI_ENTRY_BAD || kind == CFI_ENTRY_END ||
        (is_live && range_index_add(&ranges->index, fde.start, fde.end - fde.start, 0) < 0))
      break;
  }
  blob_free(bytes);
}

// With no section headers the size is unknown, but a zero length ends the entries.
static void load_through_header(struct function_ranges *ranges, struct elf_image *image) {
  const struct elf_file *file = elf_image_headers(image);
  struct elf_part part = elf_segment_part(file, elf_file_segment(file, PT_GNU_EH_FRAME));
  uint8_t bytes[16];
  struct cursor header = block_cache_read_some(NULL, &part.bytes, 0, bytes, sizeof bytes);
  uint8_t encoding = (uint8_t)(cursor_u32(&header) >> 8);
  ranges->eh_frame_address =
      cfi_pointer_read(&header, encoding, (struct pointer_bases){part.address + 4, part.address});
  if (!header.failed)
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
    ranges->is_32_bit = images[i]->elf->word_bytes == 4;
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
    add_ranges(ranges, &ranges->eh_frame, ranges->eh_frame_address);
    add_ranges(ranges, &ranges->debug_frame, 0);
  }
  const struct range *holder = range_index_find(&ranges->index, address);
  struct range_walk walk = range_index_walk(&ranges->index, address);
  return holder ? holder : range_walk_next(&walk);
}
