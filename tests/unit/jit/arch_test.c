// The executor's machine code, run in this process.
#include "backends/jit/executor/arch.h"
#include <criterion/criterion.h>
#include <sys/mman.h>

enum {
  CODE_BYTES = 64 * KIB // whole pages, of any size
};

static uint8_t *map(size_t size) {
  uint8_t *start =
      mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  cr_assert_neq(start, MAP_FAILED);
  return start;
}

static void make_executable(uint8_t *code) {
  cr_assert_eq(mprotect(code, CODE_BYTES, PROT_READ | PROT_EXEC), 0);
  arch_flush_code((char *)code, CODE_BYTES);
}

static int twice(int value) {
  return 2 * value;
}

Test(arch, stubs_reach_pointers_far_away_on_either_side) {
  size_t reach = 1023 * MIB, count = CODE_BYTES / arch_stub_bytes;
  uint8_t *code = map(2 * reach + CODE_BYTES) + reach;
  for (size_t i = 0; i < count; i++) {
    uint64_t *pointer = (uint64_t *)(i % 2 ? code - reach : code + reach) + i;
    *pointer = (uint64_t)twice;
    arch_write_stub(code + i * arch_stub_bytes, pointer);
  }
  make_executable(code);
  for (size_t i = 0; i < count; i++)
    cr_assert_eq(((int (*)(int))(code + i * arch_stub_bytes))(21), 42);
}

static uint64_t asked;

static uint64_t resolve_to_twice(uint64_t trampoline) {
  asked = trampoline;
  return (uint64_t)twice;
}

// Returns the first of `*count`, which all lead to `resolve`.
static uint8_t *trampolines_make(uint64_t (*resolve)(uint64_t trampoline), size_t *count) {
  *count = (CODE_BYTES - ARCH_JUMP_MAX_BYTES) / arch_trampoline_bytes;
  uint8_t *code = map(CODE_BYTES), *jump = code + *count * arch_trampoline_bytes;
  for (size_t i = 0; i < *count; i++)
    arch_write_trampoline(code + i * arch_trampoline_bytes, jump);
  arch_write_jump(jump, arch_resolver(resolve));
  make_executable(code);
  return code;
}

// clang would look for a function's type in the bytes before it.
#ifdef __clang__
__attribute__((no_sanitize("function")))
#endif
static int
call_with_21(uint8_t *code) {
  return ((int (*)(int))code)(21);
}

Test(arch, each_trampoline_gives_its_own_address) {
  size_t count;
  for (uint8_t *at = trampolines_make(resolve_to_twice, &count); count--;
       at += arch_trampoline_bytes)
    cr_assert(call_with_21(at) == 42 && asked == (uint64_t)at);
}

#ifdef __aarch64__
#include <sys/prctl.h>

#pragma GCC push_options
#pragma GCC target("+sve")
#include <arm_sve.h>

// Vector n holds n in each lane, and predicate n has its first n lanes set.
static int count_right(svint32_t a, svint32_t b, svint32_t c, svint32_t d, svint32_t e, svint32_t f,
                       svint32_t g, svint32_t h, svbool_t one, svbool_t two, svbool_t three,
                       svbool_t four) {
  svbool_t all = svptrue_b32();
#define HOLDS(vector, value) (svaddv(all, vector) == (value) * (long)svcntw())
  return HOLDS(a, 1) + HOLDS(b, 2) + HOLDS(c, 3) + HOLDS(d, 4) + HOLDS(e, 5) + HOLDS(f, 6) +
         HOLDS(g, 7) + HOLDS(h, 8) + (svcntp_b32(all, one) == 1) + (svcntp_b32(all, two) == 2) +
         (svcntp_b32(all, three) == 3) + (svcntp_b32(all, four) == 4);
}

static uint64_t resolve_and_clobber(uint64_t trampoline UNUSED) {
  __asm__ volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7\ndup z\\n\\().b, 0\npfalse p\\n\\().b\n.endr");
  return (uint64_t)count_right;
}

static __attribute__((noinline)) int pass_scalable(void) {
  return ((__typeof__(&count_right))trampolines_make(resolve_and_clobber, &(size_t){0}))(
      svdup_s32(1), svdup_s32(2), svdup_s32(3), svdup_s32(4), svdup_s32(5), svdup_s32(6),
      svdup_s32(7), svdup_s32(8), svwhilelt_b32(0, 1), svwhilelt_b32(0, 2), svwhilelt_b32(0, 3),
      svwhilelt_b32(0, 4));
}
#pragma GCC pop_options

Test(arch, scalable_arguments_of_any_length_survive_the_resolver) {
  for (unsigned long bytes = 16; bytes <= 256; bytes *= 2) {
    if (prctl(PR_SVE_SET_VL, bytes, 0UL, 0UL, 0UL) < 0)
      cr_skip_test("this CPU has no SVE");
    cr_assert_eq(pass_scalable(), 12, "with vectors of %lu bytes", bytes);
  }
}
#endif
