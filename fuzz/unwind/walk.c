// The stack walk, over a module, JIT code and a file that cannot be read. The input is either a
// whole module, with threads made at random, or machine code, rules and one exact thread.
// Cold and warm caches must give the same stack.
#include "base/hash.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "fuzz/unwind/module.h"
#include "unwind/unwind.h"
#include <assert.h>

enum {
  BIAS = 0x500000,
  JIT = 0x100000,
  UNREADABLE = 0x200000,
  STACK = 0x7f000000,
  STACK_WORDS = 64,
  WALK_COUNT = 8,
  MOST_FRAMES = 12,
};

struct world {
  struct unwind_region regions[3];
  struct unwinder *unwinder;
};

static const struct unwind_region *find_region(void *context, uint64_t address) {
  const struct world *world = context;
  for (size_t i = 0; i < ARRAY_SIZE(world->regions); i++)
    if (address >= world->regions[i].start && address < world->regions[i].end)
      return &world->regions[i];
  return NULL;
}

static bool world_open(struct world *world, struct elf_file *file) {
  uint64_t start, end;
  if (!elf_file_code_range(file, &start, &end))
    return false;
  *world = (struct world){{{start + BIAS, end + BIAS, BIAS, unwind_table_new(file, file), file},
                           {JIT, JIT + 4096, .is_jit = true},
                           {UNREADABLE, UNREADABLE + 4096}},
                          unwinder_new()};
  return true;
}

static void world_close(struct world *world) {
  unwind_table_free(world->regions[0].table);
  unwinder_free(world->unwinder);
}

struct result {
  enum unwind_end end;
  size_t count;
  struct unwind_frame frames[MOST_FRAMES];
};

static struct result walk_once(struct world *world, const struct unwind_input *input) {
  struct result result;
  do
    result.end = unwinder_walk(world->unwinder, input, result.frames, MOST_FRAMES, &result.count);
  while (result.end == UNWIND_AGAIN);
  assert(result.count >= 1 && result.count <= MOST_FRAMES);
  assert(result.end != UNWIND_TOO_DEEP || result.count == MOST_FRAMES);
  return result;
}

// What the caches learn in a walk must not change its answer.
static void walk(struct world *world, const struct unwind_registers *registers,
                 const uint64_t *words, size_t size) {
  // Unaligned, and of the exact size, so that a read past the copy is caught.
  AUTO_FREE uint8_t *copy = malloc(1 + size);
  assert(copy);
  struct unwind_input input = {*registers, memcpy(copy + 1, words, size), size, find_region, world};
  // The same words also serve as a second stack, and as the kernel's chain.
  struct unwind_piece other = {STACK + 8 * STACK_WORDS + 64, copy + 1, size};
  AUTO_FREE uint64_t *chain = malloc(8 + size);
  assert(chain);
  chain[0] = registers->pc;
  memcpy(chain + 1, words, size);
  if (size && words[0] / 8 % 2) {
    input.pieces = &other;
    input.piece_count = 1;
    input.chain = (const uint8_t *)chain;
    input.chain_depth = 1 + size / 8;
  }
  struct result cold = walk_once(world, &input), warm = walk_once(world, &input);
  assert(cold.end == warm.end && cold.count == warm.count &&
         memcmp(cold.frames, warm.frames, cold.count * sizeof *cold.frames) == 0);
}

// The low three bits say what a word points to, and the rest where.
static uint64_t make_word(const struct world *world, uint64_t choice) {
  const struct unwind_region *code = &world->regions[0];
  uint64_t offset = choice >> 3;
  switch (choice % 8) {
  case 0:
    return offset;
  case 1:
  case 2:
    return STACK + offset * 8;
  case 3:
    return (offset % 2 ? JIT : UNREADABLE) + ARCH_INSTRUCTION_ALIGNMENT;
  default:
    return code->start + offset * ARCH_INSTRUCTION_ALIGNMENT % (code->end - code->start);
  }
}

static uint64_t random_word(const struct world *world, uint64_t *seed) {
  uint64_t choice = hash_u64(++*seed);
  return make_word(world, choice % 8 < 3 ? choice % (8 * STACK_WORDS) : choice);
}

static void run_module(const uint8_t *data, size_t size) {
  AUTO_CLOSE int fd = input_file(data, size);
  struct elf_file *file;
  struct world world;
  if (elf_file_open(fd, &file) < 0)
    return;
  if (world_open(&world, file)) {
    uint64_t seed = hash_bytes(data + size - 8, 8), stack[STACK_WORDS];
    for (unsigned count = 0; count < WALK_COUNT; count++) {
      for (size_t i = 0; i < STACK_WORDS; i++)
        stack[i] = random_word(&world, &seed);
      struct unwind_registers registers;
      arch_registers_from_sp_pc(&registers, STACK, make_word(&world, hash_u64(++seed) | 4));
      for (unsigned number = 0; number < ARCH_PC && count % 4; number++) {
        if (number == ARCH_RETURN_ADDRESS)
          registers.value[number] = random_word(&world, &seed);
        else if (number != ARCH_SP)
          registers.value[number] = STACK + hash_u64(++seed) % STACK_WORDS * 8;
        registers.known |= UINT64_C(1) << number;
      }
      walk(&world, &registers, stack, sizeof stack);
    }
    world_close(&world);
  }
  elf_file_free(file);
}

enum thread_flag {
  THREAD_IS_BLOCKED = 1 << 0, // /proc tells only its sp and pc
  THREAD_IN_PROGRAM = 1 << 1,
  THREAD_IN_SIGNAL_FRAME = 1 << 2,
};

static void run_thread(const uint8_t *data, size_t size) {
  struct cursor input = cursor_make(data, size);
  uint8_t flags = cursor_u8(&input);
  uint16_t pc = cursor_u16(&input), fp = cursor_u16(&input), other = cursor_u16(&input);
  uint8_t ruled_start = cursor_u8(&input), ruled_size = cursor_u8(&input);
  struct cursor words = input_piece(&input), instructions = input_piece(&input);
  // As compilers begin: the CFA is just above any return address that the call has pushed.
  static const uint8_t common[] = {0x0c, ARCH_SP, ARCH_HAS_LINK_REGISTER ? 0 : 8,
                                   0x80 | ARCH_RETURN_ADDRESS, 1};
  AUTO_BUFFER struct buffer rules = {0};
  eh_frame_append(&rules, cursor_make(common, ARCH_HAS_LINK_REGISTER ? 3 : sizeof common),
                  instructions, MODULE_CODE + (uint32_t)ruled_start, ruled_size,
                  flags & THREAD_IN_SIGNAL_FRAME);
  struct test_module module =
      test_module_open(&(struct module_parts){.code = input,
                                              .rules = cursor_make(rules.data, rules.size),
                                              .is_program = flags & THREAD_IN_PROGRAM});
  struct world world;
  if (cursor_left(&input) && world_open(&world, module.file)) {
    uint64_t stack[STACK_WORDS];
    size_t count = 0;
    while (count < STACK_WORDS && cursor_left(&words))
      stack[count++] = make_word(&world, cursor_u16(&words));
    struct unwind_registers registers;
    arch_registers_from_sp_pc(&registers, STACK, make_word(&world, pc));
    for (unsigned number = 0; number < ARCH_PC && !(flags & THREAD_IS_BLOCKED); number++) {
      if (number != ARCH_SP)
        registers.value[number] = make_word(&world, number == ARCH_FP ? fp : other);
      registers.known |= UINT64_C(1) << number;
    }
    walk(&world, &registers, stack, count * sizeof *stack);
    world_close(&world);
  }
  test_module_close(&module);
}

HARNESS_OF_PARTS({'m', run_module}, {'t', run_thread})
