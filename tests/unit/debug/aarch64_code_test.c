#include "backends/debug/aarch64_code.h"
#include <criterion/criterion.h>

#define NOP 0xd503201fU
#define LOAD 0xc85ffc01U       // ldaxr x1, [x0]
#define STORE 0xc802fc01U      // stlxr w2, x1, [x0]
#define LOAD_PAIR 0xc87f0801U  // ldxp x1, x2, [x0]
#define STORE_PAIR 0xc8230801U // stxp w3, x1, x2, [x0]
#define CASP 0x48227c04U       // casp x2, x3, x4, x5, [x0]
#define CALL 0x94000010U       // bl
#define RETURN 0xd65f03c0U
// Each goes this many instructions on.
#define CBNZ(distance) (0x35000002U | ((uint32_t)(distance)&0x7ffffU) << 5)
#define B_NE(distance) (0x54000001U | ((uint32_t)(distance)&0x7ffffU) << 5)
#define TBZ(distance) (0x36000001U | ((uint32_t)(distance)&0x3fffU) << 5)

enum {
  BASE = 0x1000
};

// Places count instructions.
static const struct {
  const char *name;
  uint32_t code[10];
  unsigned pc, start, end, exits[SEQUENCE_EXITS];
} cases[] = {
    {"at the load", {NOP, LOAD, NOP, STORE, CBNZ(-3), RETURN}, 1, 1, 4, {4}},
    {"after the load, with the retry", {NOP, LOAD, NOP, STORE, CBNZ(-3), RETURN}, 2, 1, 5, {5}},
    {"a retry from further back", {NOP, LOAD, STORE, NOP, B_NE(-4), RETURN}, 2, 0, 5, {5}},
    {"no retry", {LOAD, STORE, RETURN}, 1, 0, 2, {2}},
    {"compare and swap", {LOAD, NOP, B_NE(3), STORE, CBNZ(-4), RETURN}, 0, 0, 4, {5, 4}},
    {"a spin inside", {LOAD, TBZ(-1), STORE}, 0, 0, 3, {3}},
    {"a pair", {LOAD_PAIR, STORE_PAIR}, 0, 0, 2, {2}},
    {"before the load", {NOP, LOAD, STORE}, 0},
    {"after the store", {LOAD, STORE, NOP}, 2},
    {"no store", {LOAD, NOP, RETURN, STORE}, 0},
    {"a call inside", {LOAD, CALL, STORE}, 0},
    {"one instruction that needs no loop", {LOAD, CASP}, 0},
    {"too many exits", {LOAD, TBZ(9), TBZ(9), TBZ(9), TBZ(9), STORE}, 0},
};

Test(aarch64_code, a_sequence_is_found_with_every_way_out_or_not_at_all) {
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    struct sequence wanted = {0};
    for (const unsigned *exit = cases[i].exits; *exit; exit++)
      wanted.exits[wanted.exit_count++] = BASE + 4 * *exit;
    if (wanted.exit_count) {
      wanted.start = BASE + 4 * cases[i].start;
      wanted.end = BASE + 4 * cases[i].end;
    }
    struct sequence found = aarch64_sequence_at(BASE + 4 * cases[i].pc, BASE,
                                                cursor_make(cases[i].code, sizeof cases[i].code));
    cr_expect_arr_eq(&found, &wanted, sizeof found, "%s", cases[i].name);
  }
}

Test(aarch64_code, calls_are_told_from_jumps_with_or_without_authentication) {
  const uint32_t calls[] = {CALL, 0xd63f0020, 0xd63f083f, 0xd73f0822}; // blr, blraaz, blraa
  const uint32_t others[] = {RETURN, 0x14000010, 0xd61f0020, 0xd71f0822, 0xd65f0bff};
  for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
    cr_expect(aarch64_is_call(calls[i]), "%x", calls[i]);
  for (size_t i = 0; i < ARRAY_SIZE(others); i++)
    cr_expect_not(aarch64_is_call(others[i]), "%x", others[i]);
}
