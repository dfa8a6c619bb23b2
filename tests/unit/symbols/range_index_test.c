#include "base/hash.h"
#include "symbols/range_index.h"
#include <criterion/criterion.h>

Test(range_index, agrees_with_a_linear_search) {
  for (uint64_t count = 0; count < 2000; count = count * 3 + 1) {
    CLEANUP(range_index_free) struct range_index index = {0};
    for (uint32_t i = 0; i < count; i++) {
      uint64_t random = hash_u64(count * 4096 + i);
      uint64_t start = i == 20 && count % 2 ? UINT64_MAX - 5 : random % 20000;
      cr_assert_eq(range_index_add(&index, start, (random >> 32) % (i % 50 ? 20 : 900), i), 0);
    }
    for (uint64_t address = 0; address < 21000; address += 7) {
      const struct range *wanted = NULL;
      for (const struct range *range = index.ranges; count && range < index.ranges + count; range++)
        if (range_holds(range, address) && (!wanted || range->start > wanted->start))
          wanted = range;
      if (range_index_find(&index, address) != wanted)
        cr_assert_fail("at %zu of %zu ranges", (size_t)address, (size_t)count);
    }
  }
}
