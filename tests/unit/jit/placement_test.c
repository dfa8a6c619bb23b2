#include "jit/placement.h"
#include <criterion/criterion.h>
#include <string.h>

// In these, code is text, and '?' marks a byte that the linker fills in.
static struct piece pieces[8];
static struct piece_function functions[8];
static uint8_t open_bytes[8][32];
static struct objects objects = {pieces};

static struct piece *add(size_t object, const char *name, const char *code) {
  size_t index = objects.count++, size = strlen(code);
  for (size_t i = 0; i < size; i++)
    open_bytes[index][i] = code[i] == '?';
  functions[index] = (struct piece_function){0, size, name};
  pieces[index] =
      (struct piece){(uint8_t *)code, open_bytes[index], size, 4, object, &functions[index], 1};
  objects.object_count = MAX(objects.object_count, object + 1);
  return &pieces[index];
}

static void expect(const char *code, size_t size, const char *wanted) {
  AUTO_BUFFER struct buffer placed = {0}, text = {0};
  placement_find(&objects, 1000, (const uint8_t *)code, size, &placed);
  const struct placed_function *found = (const void *)placed.data;
  for (size_t i = 0; i < placed.size / sizeof *found; i++)
    buffer_printf(&text, "%s@%d ", found[i].name, (int)found[i].address);
  cr_assert_str_eq(buffer_text(&text), wanted);
}

#define EXPECT(code, wanted) expect(code, sizeof(code) - 1, wanted)

Test(placement, pieces_are_found_whatever_their_relocations_hold) {
  add(0, "short", "ab??");
  add(0, "long", "cd????ef");
  add(0, "dropped", "gh??");
  EXPECT("cd1234efab56", "long@1000 short@1008 ");
}

Test(placement, a_piece_is_not_found_off_its_alignment_or_inside_another) {
  add(0, "dropped", "ret");
  add(0, "whole", "pushret.");
  EXPECT("pushret..ret", "whole@1000 ");
}

Test(placement, look_alikes_get_no_name) {
  add(0, "one", "jm??");
  add(0, "other", "jm??");
  EXPECT("jm12", "");
  EXPECT("jm12jm34", "");
}

Test(placement, a_piece_that_fits_twice_gets_no_name) {
  add(0, "one", "jm??");
  EXPECT("jm12jm34", "");
}

Test(placement, a_call_tells_look_alikes_apart) {
  add(0, "one", "jm??");
  add(0, "other", "jm??");
  struct piece *caller = add(0, "caller", "call????");
  caller->references =
      &(struct piece_reference){REFERENCE_DISTANCE, 4, .target = 1, .distance = -4};
  caller->reference_count = 1;
  EXPECT("call\x04\0\0\0jm12jm34", "caller@1000 other@1012 ");
  EXPECT("call\x08\0\0\0jm12jm34stub", "caller@1000 ");
}

Test(placement, an_aarch64_branch_tells_look_alikes_apart) {
  add(0, "one", "jm??");
  add(0, "other", "jm??");
  struct piece *caller = add(0, "caller", "call????");
  caller->references = &(struct piece_reference){REFERENCE_BRANCH, 4, .target = 1};
  caller->reference_count = 1;
  EXPECT("call\x02\0\0\x94jm12jm34", "caller@1000 other@1012 ");
  EXPECT("jm12jm34call\xfd\xff\xff\x97", "other@1000 caller@1008 ");
}

Test(placement, an_aarch64_address_tells_look_alikes_apart) {
  add(0, "one", "jm??");
  add(0, "other", "jm??");
  struct piece *caller = add(0, "caller", "take????????");
  caller->references = (struct piece_reference[]){{REFERENCE_PAGE, 4, .target = 1},
                                                  {REFERENCE_ADD, 8, 4, .target = 1}};
  caller->reference_count = 2;
  // adrp x0 with this page or the next, then add x0, x0, 1016
  EXPECT("take\0\0\0\x90\0\xe0\x0f\x91jm12jm34", "caller@1000 other@1016 ");
  EXPECT("take\0\0\0\xb0\0\xe0\x0f\x91jm12jm34", "caller@1000 ");
}

Test(placement, look_alikes_in_another_object_do_not_count) {
  static const char shared[] = "inline";
  add(0, shared, "a long, shared one..");
  add(0, "first_init", "init");
  add(1, shared, "a long, shared one..");
  add(1, "second_init", "init");
  add(1, "own", "own code");
  EXPECT("initown codea long, shared one..", "second_init@1000 own@1004 inline@1012 ");
  EXPECT("inita long, shared one..", "inline@1004 ");
}
