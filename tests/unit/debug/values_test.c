#include "debug/location.h"
#include "debug/registers.h"
#include "debug/scalar.h"
#include <criterion/criterion.h>
#include <dwarf.h>
#include <errno.h>
#include <string.h>

Test(scalar, a_value_that_fits_reads_back_and_any_other_is_refused) {
  static const struct {
    struct scalar_type type;
    const char *text, *shown;
  } cases[] = {
      {{SCALAR_SIGNED, 1}, "-128", "-128"},
      {{SCALAR_SIGNED, 1}, "128"},
      {{SCALAR_SIGNED, 1}, "0xff", "-1"},
      {{SCALAR_SIGNED, 4}, "010", "10"},
      {{SCALAR_SIGNED, 4}, "1x"},
      {{SCALAR_SIGNED, 4}, ""},
      {{SCALAR_SIGNED, 8}, "-9223372036854775808", "-9223372036854775808"},
      {{SCALAR_UNSIGNED, 2}, "-1"},
      {{SCALAR_UNSIGNED, 8}, "18446744073709551616"},
      {{SCALAR_BOOLEAN, 1}, "TRUE", "true"},
      {{SCALAR_BOOLEAN, 1}, "2"},
      {{SCALAR_FLOAT, 4}, "0.1", "0.1"},
      {{SCALAR_FLOAT, 4}, "1e50"},
      {{SCALAR_FLOAT, 8}, "0.30000000000000004", "0.30000000000000004"},
      {{SCALAR_POINTER, 8}, "255", "0xff"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    AUTO_BUFFER struct buffer shown = {0};
    struct error error;
    uint64_t bits;
    if (scalar_parse(cases[i].type, cases[i].text, &bits, &error) == 0)
      scalar_write(cases[i].type, bits, &shown);
    cr_expect_str_eq(buffer_text(&shown), cases[i].shown ? cases[i].shown : "", "%s",
                     cases[i].text);
  }
}

static int read_register(void *context UNUSED, uint64_t number, uint64_t *value) {
  *value = 1000 * number;
  return 0;
}

static int evaluate(const Dwarf_Op *operations, size_t count, struct location *location) {
  struct error error;
  return location_evaluate(operations, count, NULL, &(struct location_frame){0x100, read_register},
                           location, &error);
}

Test(location, addresses_registers_and_values_are_told_apart) {
  struct location found;
  cr_assert_eq(evaluate((Dwarf_Op[]){{DW_OP_addr, 8}}, 1, &found), 0);
  cr_assert(found.kind == LOCATION_MEMORY && found.number == 0x108);
  cr_assert_eq(evaluate((Dwarf_Op[]){{DW_OP_reg5}}, 1, &found), 0);
  cr_assert(found.kind == LOCATION_REGISTER && found.number == 5);
  Dwarf_Op doubled[] = {
      {DW_OP_breg3, (Dwarf_Word)-1}, {DW_OP_lit1}, {DW_OP_shl}, {DW_OP_stack_value}};
  cr_assert_eq(evaluate(doubled, ARRAY_SIZE(doubled), &found), 0);
  cr_assert(found.kind == LOCATION_VALUE && found.number == 5998);
}

Test(location, what_cannot_be_known_is_never_guessed) {
  struct location found;
  cr_assert_eq(evaluate(NULL, 0, &found), -ENODATA);
  cr_assert_eq(evaluate((Dwarf_Op[]){{DW_OP_lit1}, {DW_OP_plus}}, 2, &found), -ENODATA);
  cr_assert_eq(evaluate((Dwarf_Op[]){{DW_OP_entry_value}}, 1, &found), -ENODATA);
  cr_assert_eq(evaluate((Dwarf_Op[]){{DW_OP_reg0}, {DW_OP_piece, 4}}, 2, &found), -ENOTSUP);
}

Test(registers, the_tag_word_follows_the_top_of_the_stack) {
  struct register_file file;
  register_file_init(&file, &target_x86_64, NULL);
  const struct cpu_register *tag = register_by_name(&file, "ftag");
  // After fld1 and fldz: the top is register 6, which is zero, and register 7 is one.
  uint8_t set[REGISTER_SET_BYTES] = {[3] = 6 << 3, [4] = 0xc0, [55] = 0x80, 0xff, 0x3f}, value[4];
  register_load(tag, set, value);
  cr_assert_arr_eq(value, ((uint8_t[]){0xff, 0x1f, 0, 0}), sizeof value);
  set[4] = 0;
  register_store(tag, set, value);
  cr_assert_eq(set[4], 0xc0);
}

Test(registers, a_cpu_with_every_feature_fits) {
  uint8_t floating[REGISTER_SET_BYTES];
  memset(floating, 0xff, sizeof floating);
  struct register_file file;
  register_file_init(&file, &target_x86_64, floating);
  cr_assert_leq(file.count, ARRAY_SIZE(file.all));
  const struct cpu_register *last = register_by_name(&file, "zmm31h");
  cr_assert_eq(last->offset + last->size, REGISTER_SET_BYTES);
}

Test(registers, aarch64_has_signature_masks_only_if_its_cpu_signs) {
  struct register_file file;
  register_file_init(&file, target_cpu_find("aarch64"), NULL);
  cr_assert_null(register_by_name(&file, "pauth_cmask"));
  cr_assert_str_eq(register_by_name(&file, "LR")->name, "x30");
  cr_assert_str_eq(register_by_dwarf(&file, 95)->name, "v31");
  register_file_init(&file, file.cpu, (uint8_t[REGISTER_SET_BYTES]){[6] = 0x7f, [14] = 0x7f});
  cr_assert_eq(register_by_name(&file, "pauth_cmask")->offset, 8);
  cr_assert_null(target_cpu_find("riscv64"));
}
