// Where functions start and end according to call-frame information, which outlives stripping.
#pragma once

#include "symbols/elf_image.h"
#include "symbols/range_index.h"

// Zeroed is empty.
struct function_ranges {
  struct blob eh_frame, debug_frame; // until the first search
  uint64_t eh_frame_address;
  bool is_32_bit;
  struct range_index index;
};

// Loads .eh_frame of `image` and .debug_frame of either image. Both may be NULL.
void function_ranges_load(struct function_ranges *ranges, struct elf_image *image,
                          struct elf_image *debug_image);
void function_ranges_free(struct function_ranges *ranges);

// The range that holds `address`; else the nearest one before it; else NULL.
const struct range *function_ranges_nearest(struct function_ranges *ranges, uint64_t address);
