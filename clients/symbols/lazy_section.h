// A debug section whose bytes are read or inflated only when they are asked for. Its memory has
// the section's whole size from the start, and holds zeros elsewhere.
#pragma once

#include "symbols/debug_section.h"

struct lazy_section {
  struct elf_image *image;
  struct debug_section stored;
  uint8_t *data;                        // `stored.size` zeroed bytes, in pages of their own
  bool *chunk_is_read;                  // for a plain section
  struct z_stream_s *stream;            // for a compressed one
  uint64_t consumed_bytes, ready_bytes; // of what is stored; of the start of `data`
  bool has_failed;
};

// Makes the part of [offset, offset + size) that is inside the section valid. After one failure,
// which the image notes, it is always false.
bool lazy_section_need(struct lazy_section *section, uint64_t offset, uint64_t size);
void lazy_section_free(struct lazy_section *section);
