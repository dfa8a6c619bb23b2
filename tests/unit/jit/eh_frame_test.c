#include "backends/jit/executor/eh_frame.h"
#include <criterion/criterion.h>
#include <errno.h>

enum {
  ADDRESS = 0x7000,
  ENCODING_AT = 16,
  FDE_AT = 20,
  TERMINATOR_AT = 40,
};

// As gcc writes it: a CIE "zR" with 32-bit distances, then an FDE for 0x20 bytes at 0x6f1c.
static const uint8_t sample[] = "\x10\0\0\0"
                                "\0\0\0\0"
                                "\1zR\0"
                                "\1\x78\x10\1"
                                "\x1b\0\0\0"
                                "\x10\0\0\0"
                                "\x18\0\0\0"
                                "\x00\xff\xff\xff"
                                "\x20\0\0\0"
                                "\0\0\0\0"
                                "\0\0\0";

static struct eh_frame section;

static int read_changed(size_t size, size_t at, uint8_t value) {
  uint8_t bytes[sizeof sample];
  memcpy(bytes, sample, sizeof sample);
  bytes[at] = value;
  free(section.functions);
  section = (struct eh_frame){0};
  return eh_frame_read(cursor_make(bytes, size), ADDRESS, &section, &(struct error){0});
}

Test(eh_frame, lists_each_function_with_its_entry) {
  cr_assert_eq(read_changed(sizeof sample, 0, sample[0]), 0);
  cr_assert(section.count == 1 && section.is_terminated);
  cr_assert_eq(section.functions[0].start, 0x6f1c);
  cr_assert_eq(section.functions[0].size, 0x20);
  cr_assert_eq(section.functions[0].entry, ADDRESS + FDE_AT);
}

Test(eh_frame, absolute_addresses_are_taken_as_they_are) {
  cr_assert_eq(read_changed(sizeof sample, ENCODING_AT, 0x03), 0);
  cr_assert_eq(section.functions[0].start, 0xffffff00);
}

Test(eh_frame, a_section_is_cut_only_between_entries) {
  for (size_t size = 1; size < sizeof sample; size++) {
    bool is_between = size == FDE_AT || size == TERMINATOR_AT;
    cr_assert_eq(read_changed(size, 0, sample[0]), is_between ? 0 : -EINVAL, "%zu", size);
    cr_assert_not(section.is_terminated);
  }
}

Test(eh_frame, what_the_unwinder_would_trip_on_is_refused) {
  cr_assert_eq(read_changed(sizeof sample, FDE_AT + 4, 0x40), -EINVAL); // a CIE before the start
  cr_assert_eq(read_changed(sizeof sample, FDE_AT + 4, 0x04), -EINVAL); // an FDE as its own CIE
  cr_assert_eq(read_changed(sizeof sample, 8, 2), -EINVAL);             // the version
  cr_assert_eq(read_changed(sizeof sample, 10, 'Q'), -EINVAL);
  cr_assert_eq(read_changed(sizeof sample, ENCODING_AT, 0x9b), -EINVAL); // indirect
  cr_assert_eq(read_changed(sizeof sample, ENCODING_AT, 0x17), -EINVAL); // no such format
}
