#include "symbols/kernel_symbols.h"
#include <criterion/criterion.h>

Test(kernel_symbols, names_only_addresses_inside_listed_code) {
  static const char text[] = "0000000000000000 A fixed_percpu_data\n"
                             "ffffffff81000000 T _stext\n"
                             "ffffffff81000000 T startup\n"
                             "ffffffff81000100 t helper\n"
                             "ffffffff81000200 T _etext\n"
                             "ffffffff81001000 D some_data\n"
                             "ffffffffc0002000 t later\t[module]\n"
                             "ffffffffc0001000 t earlier\t[module]\n";
  struct kernel_symbols symbols = {0};
  for (size_t i = 0; i < sizeof text - 1; i++)
    cr_assert_eq(kernel_symbols_feed(&symbols, (const uint8_t *)text + i, 1), 0);
  kernel_symbols_finish(&symbols);
  cr_assert_str_eq(kernel_symbols_lookup(&symbols, 0xffffffff810000ff), "startup");
  cr_assert_str_eq(kernel_symbols_lookup(&symbols, 0xffffffff81000100), "helper");
  cr_assert_str_eq(kernel_symbols_lookup(&symbols, 0xffffffffc0001010), "earlier");
  static const uint64_t outside[] = {0x10, 0xffffffff81000200, 0xffffffff81001008,
                                     0xffffffffd0000000};
  for (size_t i = 0; i < ARRAY_SIZE(outside); i++)
    cr_assert_null(kernel_symbols_lookup(&symbols, outside[i]));
  kernel_symbols_free(&symbols);
}
