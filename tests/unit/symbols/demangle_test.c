#include "base/text.h"
#include "symbols/demangle.h"
#include <criterion/criterion.h>

static void expect_shown(const char *symbol, unsigned options, const char *wanted) {
  AUTO_BUFFER struct buffer name = {0};
  demangle_symbol(&name, symbol, options);
  cr_expect_str_eq(buffer_text(&name), wanted, "%s gave %s", symbol, buffer_text(&name));
}

Test(demangle, shows_what_the_programmer_wrote) {
  static const char *const cases[][2] = {
      {"memcpy@@GLIBC_2.14", "memcpy"},
      {"parse.constprop.0.isra.0.cold", "parse"},
      {"parse.part.12", "parse"},
      {"parse.cold.1", "parse"},
      {"parse.__uniq.1234.llvm.5678", "parse"},
      {"main._omp_fn.0", "main._omp_fn.0"},
      {"list.part", "list.part"},
      {".cold", ".cold"},
      {"_ZN4shop4CartIiE4fillEl.isra.0", "shop::Cart<int>::fill"},
      {"_ZNKSt9type_info10__do_catchEPKS_PPvj@@GLIBCXX_3.4", "std::type_info::__do_catch"},
      {"_Z3maxIiET_S0_S0_", "max<int>"},
      {"_ZN3std2rt10lang_start17h0123456789abcdefE.llvm.77", "std::rt::lang_start"},
      {"_ZN4core3ptr13drop$LT$T$GT$17h0123456789abcdefE", "core::ptr::drop<T>"},
      {"_RNvNtCs1234_7program4shop4fill", "program::shop::fill"},
      {"_Zebra", "_Zebra"},
      {"_Run", "_Run"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
    expect_shown(cases[i][0], false, cases[i][1]);
}

Test(demangle, keeps_the_dots_of_go) {
  expect_shown("main.cold", DEMANGLE_GO, "main.cold");
  expect_shown("runtime.goexit.abi0", DEMANGLE_GO, "runtime.goexit");
}

Test(demangle, has_a_short_and_a_full_form_in_each_language) {
  static const char *const cases[][3] = {
      {"_Z3maxIiET_S0_S0_", "max<int>", "max<int>(int, int)"},
      {"_ZNK4Cart4sizeEv.cold", "Cart::size", "Cart::size() const"},
      {"_ZN1a1f28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE", "a::f::{{closure}}",
       "a::f::{{closure}}#012345"},
      {"_D4shop4Cart4fillMFiAyaZv", "shop.Cart.fill", "shop.Cart.fill(int, immutable(char)[])"},
      {"_Dmain", "D main", "D main"},
      {"camlStdlib__List__init_aux_190", "Stdlib.List.init_aux", "Stdlib.List.init_aux_190"},
      {"camlStdlib__List.map_123", "Stdlib.List.map", "Stdlib.List.map_123"},
      {"camlShop$fill_7", "Shop.fill", "Shop.fill_7"},
      {"camlShop__$2b$21_9", "Shop.+!", "Shop.+!_9"},
      {"caml_alloc_shr", "caml_alloc_shr", "caml_alloc_shr"},
      {"shop__cart__fill__2", "shop.cart.fill", "shop.cart.fill#2"},
      {"shop__Oadd", "shop.\"+\"", "shop.\"+\""},
      {"aSO__bSO__cSO__dSO", "aSO__bSO__cSO__dSO", "aSO__bSO__cSO__dSO"},
      {"Ljava/lang/String;indexOf(Ljava/lang/String;[I)I", "java.lang.String.indexOf",
       "java.lang.String.indexOf(java.lang.String, int[])"},
      {"Lshop/Cart;::price", "shop.Cart.price", "shop.Cart.price"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    expect_shown(cases[i][0], DEMANGLE_ADA, cases[i][1]);
    expect_shown(cases[i][0], DEMANGLE_ADA | DEMANGLE_FULL, cases[i][2]);
  }
  expect_shown("uv__io_poll", 0, "uv__io_poll");
}

Test(demangle, takes_long_symbols) {
  AUTO_BUFFER struct buffer symbol = {0}, wanted = {0};
  buffer_append_text(&symbol, "_ZN");
  for (int i = 0; i < 300; i++) {
    buffer_append_text(&symbol, "5scope");
    buffer_append_text(&wanted, "scope::");
  }
  buffer_append_text(&symbol, "1fEv");
  buffer_append_text(&wanted, "f");
  expect_shown(buffer_text(&symbol), false, buffer_text(&wanted));
}

Test(demangle, cuts_a_name_that_doubles_at_each_step) {
  AUTO_BUFFER struct buffer symbol = {0}, name = {0};
  buffer_append_text(&symbol, "_Z1fI1PIiiE");
  for (const char *step = "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"; *step; step++)
    buffer_printf(&symbol, "S0_IS%c_S%c_E", *step, *step);
  buffer_append_text(&symbol, "Evv");
  demangle_symbol(&name, buffer_text(&symbol), false);
  cr_expect_eq(name.size, LIMIT_DEMANGLED_NAME_BYTES + 3);
  cr_expect(text_starts_with(buffer_text(&name), "f<P<int, int>, P<P<int, int>"));
  cr_expect(text_ends_with(buffer_text(&name), "..."));
}

Test(demangle, gives_up_on_symbols_that_never_finish) {
  const char *rust = "_RNvC1a1fINvC1a1gFGzzzzzzzzzz_EuE";
  expect_shown(rust, false, rust);
  AUTO_BUFFER struct buffer pack = {0};
  buffer_append_text(&pack, "_Z1fIDp1QI1PIiiE");
  for (const char *step = "23456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"; *step; step++)
    buffer_printf(&pack, "S1_IS%c_S%c_E", *step, *step);
  buffer_append_text(&pack, "EEvv");
  expect_shown(buffer_text(&pack), false, buffer_text(&pack));
  expect_shown("_Z8dispatchIJicEEvDpT_", false, "dispatch<int, char>");
}
