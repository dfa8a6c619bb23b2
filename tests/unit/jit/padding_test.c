#include "bridges/llvm/padding.h"
#include <criterion/criterion.h>

#define CIE 16, 0, 0x00527a01, 0x01107801, 0x1b
#define FDE(length, distance) length, distance, 0x1000, 0x20, 0

Test(padding, a_gap_joins_the_entry_before_it) {
  const uint32_t strays[] = {0, 16, UINT32_MAX};
  for (size_t i = 0; i < ARRAY_SIZE(strays); i++) {
    uint32_t frames[] = {CIE, FDE(16, 24), strays[i], FDE(16, 48), strays[i], CIE, 0};
    const uint32_t mended[] = {CIE, FDE(20, 24), 0, FDE(20, 48), 0, CIE, 0};
    cr_assert(padding_absorb((uint8_t *)frames, sizeof frames));
    cr_assert_arr_eq(frames, mended, sizeof frames);
  }
}

Test(padding, whole_or_hopeless_frames_stay_as_they_are) {
  uint32_t whole[] = {CIE, FDE(16, 24), FDE(16, 44), 0}, hopeless[] = {CIE, 0, FDE(16, 4), 0};
  cr_assert_not(padding_absorb((uint8_t *)whole, sizeof whole));
  cr_assert_not(padding_absorb((uint8_t *)hopeless, sizeof hopeless));
}
