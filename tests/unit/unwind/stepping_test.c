// Real programs, unwound at every instruction.
#include "program.h"
#include "stepper.h"
#include <criterion/criterion.h>

#ifdef __x86_64__
#define LOADER "/lib64/ld-linux-x86-64.so.2"
#define BRANCH_PROTECTION "-fcf-protection -Wl,-z,ibtplt,--no-ld-generated-unwind-info"
#else
#define LOADER "/lib/ld-linux-aarch64.so.1"
#define BRANCH_PROTECTION "-mbranch-protection=standard"
#endif

static void require_ptrace(void) {
  if (!stepper_can_run())
    cr_skip_test("needs ptrace");
}

TestSuite(stepping, .init = require_ptrace, .fini = program_remove, .timeout = 250);

static struct tally step(struct stepping stepping) {
  struct tally tally = stepper_run(&stepping);
  cr_assert_eq(tally.exit_status, 0, "%s: status %d", stepping.argv[1], tally.exit_status);
  cr_assert_gt(tally.steps, 30);
  return tally;
}

static struct tally step_part(const char *program, const char *part) {
  return step((struct stepping){.argv = (const char *[]){program, part, NULL}});
}

static struct tally step_process(const char *program, const char *part) {
  return step(
      (struct stepping){.argv = (const char *[]){program, part, "0", NULL}, .from_start = true});
}

static void expect_right(struct tally tally, size_t allowed_gaps, const char *part) {
  cr_expect_eq(tally.wrong, 0, "%s: %zu wrong, first %s", part, tally.wrong, tally.first_wrong);
  cr_expect_leq(tally.marked, allowed_gaps, "%s: %zu gaps, first %s", part, tally.marked,
                tally.first_marked);
}

static void expect_parts_right(const char *command, const char *names) {
  const char *program = program_build(command);
  AUTO_FREE char *copy = strdup(names);
  for (char *rest = copy, *part; (part = strsep(&rest, " "));)
    expect_right(step_part(program, part), 0, part);
}

#define EVERY_PART "calls libc clock signal fault thread clone vfork rules bare jit"

Test(stepping, glibc_with_lazy_binding) {
  expect_parts_right("gcc -O2 -Wl,-z,lazy $SOURCES", EVERY_PART);
}

Test(stepping, frame_pointers_with_rules) {
  expect_parts_right("gcc -O2 -fno-omit-frame-pointer $SOURCES", "calls signal bare jit");
}

Test(stepping, lld_and_its_plt_without_rules) {
  expect_parts_right("clang -O2 -fuse-ld=lld -Wl,-z,lazy $SOURCES", "calls clock");
}

Test(stepping, gold_at_a_fixed_address) {
  expect_parts_right("gcc -O2 -fuse-ld=gold -no-pie -Wl,-z,lazy $SOURCES", "calls clock");
}

Test(stepping, plt_with_branch_protection) {
  expect_parts_right("gcc -O2 -Wl,-z,lazy " BRANCH_PROTECTION " $SOURCES", "calls clock");
}

#ifdef __aarch64__
Test(stepping, signed_return_addresses_in_leaves_too) {
  expect_parts_right("gcc -O2 -mbranch-protection=pac-ret+leaf $SOURCES", "calls signal jit");
  expect_parts_right("clang -O2 -mbranch-protection=pac-ret+leaf+b-key $SOURCES", "calls signal");
}
#endif

Test(stepping, musl_dynamic) {
  expect_parts_right("musl-gcc -O2 $SOURCES", EVERY_PART);
}

Test(stepping, musl_static_from_first_instruction_to_last) {
  const char *program = program_build("musl-gcc -O2 -static -s $SOURCES");
  expect_right(step_process(program, "libc"), 0, "libc");
  struct tally tally = step_process(program, "thread");
  expect_right(tally, 0, "thread");
  cr_expect_eq(tally.tasks, 2);
}

Test(stepping, static_without_an_index_from_first_instruction_to_last) {
  struct tally tally =
      step_process(program_build("gcc -O2 -static -Wl,--no-eh-frame-hdr $SOURCES"), "plt");
  expect_right(tally, 0, "plt");
  cr_expect_gt(tally.slices, 0);
}

Test(stepping, started_through_the_loader) {
  const char *argv[] = {LOADER, program_build("gcc -O2 $SOURCES"), "plain", "0", NULL};
  expect_right(step((struct stepping){.argv = argv, .from_start = true}), 0, "loader");
}

// In a realigned frame, the old stack pointer is for one instruction known only from the red zone.
Test(stepping, compiled_without_any_rules) {
  const char *commands[] = {
      "gcc -O2 -fno-asynchronous-unwind-tables $SOURCES",
      "gcc -O0 -fno-asynchronous-unwind-tables $SOURCES",
      "clang -Os -fno-asynchronous-unwind-tables -fno-unwind-tables $SOURCES"};
  for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
    const char *program = program_build(commands[i]);
    expect_right(step_part(program, "calls"), 1, commands[i]);
    expect_right(step_part(program, "vfork"), 0, commands[i]);
  }
}

Test(stepping, debug_frame_in_a_separate_compressed_file) {
  const char *program = program_build("gcc -O2 -g -fno-asynchronous-unwind-tables $SOURCES && "
                                      "objcopy --only-keep-debug --compress-debug-sections "
                                      "program debug && strip program");
  struct tally tally = step((struct stepping){.argv = (const char *[]){program, "calls", NULL},
                                              .debug_path = program_neighbour("debug")});
  expect_right(tally, 0, "calls");
  cr_expect_geq(tally.slices, 2);
}

// These change stacks behind the stepper's back, so only the verdict can be judged. It may fail
// between the load of the new stack pointer and the jump, which is further on AArch64.
Test(stepping, longjmp_and_coroutines_reach_a_root) {
  const char *program = program_build("gcc -O2 $SOURCES");
  struct tally tally = step_part(program, "longjmp");
  cr_expect_leq(tally.steps - tally.whole, ARCH_HAS_LINK_REGISTER ? 32 : 0);
  tally = step_part(program, "context");
  cr_expect_leq(tally.steps - tally.whole, ARCH_HAS_LINK_REGISTER ? 120 : 12);
}

Test(stepping, a_blocked_thread_needs_no_frame_pointer) {
  const char *program = program_build("gcc -O2 -fno-omit-frame-pointer $SOURCES");
  const char *argv[] = {program, "plain", NULL};
  expect_right(step((struct stepping){.argv = argv, .only_sp_and_pc = true}), 0, "plain");
  // After alloca the frame's size cannot be known, and must not be guessed. The search for a lost
  // link register can still meet a stale frame there, behind a frame that it marks as unknown.
  argv[1] = "calls";
  struct tally tally = step((struct stepping){.argv = argv, .only_sp_and_pc = true});
  cr_expect_leq(tally.wrong, ARCH_HAS_LINK_REGISTER ? 4 : 0, "%s", tally.first_wrong);
  cr_expect(tally.marked > 0 && tally.marked <= tally.steps / 4, "%zu gaps", tally.marked);
}
