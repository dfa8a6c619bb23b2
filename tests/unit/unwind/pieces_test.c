// Stacks that come in several pieces, and frames that a runtime steps over.
#include "unwind/row.h"
#include "unwind/unwind.h"
#include <criterion/criterion.h>

enum {
  JIT = 0x100000,
  STACK = 0x7f0000,
  FAR = STACK + 0x40000,
};

static const struct unwind_region jit = {JIT, JIT + 0x1000, .is_jit = true};

static const struct unwind_region *find_region(void *context, uint64_t address) {
  (void)context;
  return address - jit.start < jit.end - jit.start ? &jit : NULL;
}

// Each frame's size is its first word, and its last is the return address.
static enum runtime_step step_by_size(void *context, struct runtime_cursor *cursor) {
  (void)context;
  uint64_t *sp = &cursor->registers.value[ARCH_SP], size;
  if (!stack_read(cursor->stack, *sp, 8, &size) ||
      !stack_read(cursor->stack, *sp + size - 8, 8, &cursor->registers.pc))
    return RUNTIME_STEP_CUT;
  *sp += size;
  return RUNTIME_STEP_DONE;
}

Test(pieces, a_runtime_steps_from_one_piece_to_another) {
  const uint64_t top[] = {16, JIT + 0x20, FAR + 8 - (STACK + 16)};
  const uint64_t far[] = {JIT + 0x30, 16, JIT + 0x40};
  // The cut between these two is in the middle of a word.
  const struct unwind_piece pieces[] = {{FAR + 12, (const uint8_t *)far + 12, sizeof far - 12},
                                        {FAR, (const uint8_t *)far, 12}};
  struct unwind_input input = {.stack = (const uint8_t *)top,
                               .stack_size = sizeof top,
                               .find_region = find_region,
                               .pieces = pieces,
                               .piece_count = ARRAY_SIZE(pieces),
                               .step_runtime = step_by_size};
  arch_registers_from_sp_pc(&input.registers, STACK, JIT + 0x10);
  struct unwinder *unwinder = unwinder_new();
  struct unwind_frame frames[8];
  size_t count;
  cr_expect_eq(unwinder_walk(unwinder, &input, frames, 8, &count), UNWIND_STACK_CUT);
  const struct unwind_frame expected[] = {{NULL, JIT + 0x10, STACK},
                                          {NULL, JIT + 0x1f, STACK + 16},
                                          {NULL, JIT + 0x2f, FAR + 8},
                                          {NULL, JIT + 0x3f, FAR + 24}};
  cr_assert_eq(count, ARRAY_SIZE(expected));
  cr_expect_arr_eq(frames, expected, sizeof expected);
  unwinder_free(unwinder);
}
