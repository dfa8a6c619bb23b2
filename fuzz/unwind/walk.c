// The input is a module. It is unwound from addresses all over its code, with registers and a stack
// that point into the code and the stack as the input's last bytes say.
#include "base/file.h"
#include "base/hash.h"
#include "fuzz/harness.h"
#include "unwind/unwind.h"
#include <sys/mman.h>

enum {
  BIAS = 0x500000,
  JIT = 0x100000,
  STACK = 0x7f000000,
  STACK_WORDS = 64,
  WALK_COUNT = 8,
};

static const struct unwind_region *find_region(void *context, uint64_t address) {
  const struct unwind_region *regions = context;
  for (size_t i = 0; i < 2; i++)
    if (address >= regions[i].start && address < regions[i].end)
      return &regions[i];
  return NULL;
}

static uint64_t make_word(uint64_t *seed, const struct unwind_region *code) {
  uint64_t random = hash_u64(++*seed), choice = random % 8;
  if (choice < 5)
    return code->start + (random >> 8) % (code->end - code->start);
  return choice == 5 ? JIT + 1 : STACK + (random >> 8) % STACK_WORDS * 8;
}

static void walk(struct unwinder *unwinder, struct unwind_region *regions, uint64_t seed) {
  uint64_t stack[STACK_WORDS];
  for (size_t i = 0; i < STACK_WORDS; i++)
    stack[i] = make_word(&seed, regions);
  struct unwind_input input = {.stack = (const uint8_t *)stack,
                               .stack_size = sizeof stack,
                               .find_region = find_region,
                               .context = regions};
  arch_registers_from_sp_pc(&input.registers, STACK, make_word(&seed, regions));
  for (unsigned number = 0; number < ARCH_RETURN_ADDRESS && seed % 4; number++) {
    if (number != ARCH_SP)
      input.registers.value[number] = STACK + hash_u64(seed + number) % STACK_WORDS * 8;
    input.registers.known |= UINT64_C(1) << number;
  }
  struct unwind_frame frames[12];
  size_t count;
  while (unwinder_walk(unwinder, &input, frames, ARRAY_SIZE(frames), &count) == UNWIND_AGAIN) {
  }
  if (count == 0 || count > ARRAY_SIZE(frames))
    abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  AUTO_CLOSE int fd = memfd_create("module", 0);
  struct elf_file *file;
  if (file_write_all(fd, data, size) < 0 || elf_file_open(fd, &file) < 0)
    return 0;
  uint64_t start, end;
  if (elf_file_code_range(file, &start, &end)) {
    struct unwinder *unwinder = unwinder_new();
    struct unwind_region regions[2] = {
        {start + BIAS, end + BIAS, BIAS, unwind_table_new(file, file), file},
        {JIT, JIT + 4096, .is_jit = true},
    };
    for (uint64_t i = 0; i < WALK_COUNT; i++)
      walk(unwinder, regions, hash_bytes(data + size - 8, 8) + (i << 32) + i);
    unwind_table_free(regions[0].table);
    unwinder_free(unwinder);
  }
  elf_file_free(file);
  return 0;
}
