#include "bridges/llvm/padding.h"
#include <criterion/criterion.h>

#define CIE 12, 0, 0x00527a01, 0x1b
#define FDE(length, distance) length, distance, 0x1000, 0x20

Test(padding, a_gap_joins_the_entry_before_it) {
  const uint32_t strays[] = {0, 12, UINT32_MAX};
  for (size_t i = 0; i < ARRAY_SIZE(strays); i++) {
    uint32_t frames[] = {CIE, FDE(12, 20), strays[i], FDE(12, 40), strays[i], CIE, 0};
    const uint32_t mended[] = {CIE, FDE(16, 20), 0, FDE(16, 40), 0, CIE, 0};
    cr_assert(padding_absorb((uint8_t *)frames, sizeof frames));
    cr_assert_arr_eq(frames, mended, sizeof frames);
  }
}

Test(padding, whole_or_hopeless_frames_stay_as_they_are) {
  uint32_t whole[] = {CIE, FDE(12, 20), FDE(12, 36), 0}, hopeless[] = {CIE, 0, FDE(12, 4), 0};
  cr_assert_not(padding_absorb((uint8_t *)whole, sizeof whole));
  cr_assert_not(padding_absorb((uint8_t *)hopeless, sizeof hopeless));
}
