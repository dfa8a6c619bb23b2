// A sample's whole way through a runtime's decoder, over memory that the input fills. The memory
// repeats throughout the address space, so that most pointers lead somewhere.
//
// The input is a runtime's letter, a byte of options, the layout, the registers, the native frames
// and the memory.
#include "base/text.h"
#include "fuzz/harness.h"
#include "modules/module.h"
#include "runtimes/hotspot/hotspot.h"
#include "runtimes/instance.h"
#include "runtimes/list.h"
#include "runtimes/memory.h"
#include "runtimes/still.h"
#include "runtimes/v8/v8.h"
#include <assert.h>
#include <errno.h>
#include <sys/uio.h>

enum {
  MEMORY_BYTES = 4 * KIB,
  MOST_READS = 2000,
  MOST_ENTRIES = 24,
  MOST_FRAMES = 12,
  MOST_WALKS = 16,
  CAPACITY = 48,
  BASE = 0x100000,
};

enum {
  OPTION_ATTACH = 1,
  OPTION_NATIVE = 2,
  OPTION_WHOLE = 4,
  OPTION_THREAD_POINTER = 8,
};

static uint8_t memory[MEMORY_BYTES];
static unsigned reads_left;
static char own_module, other_module, jit_module;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ssize_t process_vm_readv(pid_t pid UNUSED, const struct iovec *ours, unsigned long our_count UNUSED,
                         const struct iovec *theirs, unsigned long count,
                         unsigned long flags UNUSED) {
  uint8_t *out = ours->iov_base;
  for (size_t i = 0; i < count && reads_left && (uintptr_t)theirs[i].iov_base >= MEMORY_BYTES;
       i++) {
    if (theirs[i].iov_len > 16 * (size_t)MEMORY_BYTES)
      break;
    reads_left--;
    for (size_t done = 0, part; done < theirs[i].iov_len; done += part) {
      size_t at = ((uintptr_t)theirs[i].iov_base + done) % MEMORY_BYTES;
      part = MIN(theirs[i].iov_len - done, MEMORY_BYTES - at);
      out = mempcpy(out, memory + at, part);
    }
  }
  errno = EFAULT;
  return out == ours->iov_base ? -1 : out - (uint8_t *)ours->iov_base;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

static void take_layout(struct cursor *input, struct runtime_build *build) {
  struct hotspot_layout *hotspot = (void *)build->layout;
  struct v8_layout *v8 = (void *)build->layout;
  if (build->kind == RUNTIME_HOTSPOT) {
    *hotspot = (struct hotspot_layout){cursor_u8(input),
                                       .heaps = {{{BASE, 2 * (uint64_t)BASE}, BASE, 7}},
                                       {BASE, BASE + 512},
                                       {BASE, BASE + 128},
                                       BASE + 512};
    for (size_t i = 0; i < HOTSPOT_FIELD_COUNT; i++) {
      uint8_t byte = cursor_u8(input);
      hotspot->fields[i] =
          (struct hotspot_member){(uint16_t)(byte / 4 * 4), (uint16_t)((8 >> byte % 4) & ~1)};
    }
    return;
  }
  build->plan = (struct runtime_plan){build->kind, .root = BASE, .code = BASE};
  for (size_t i = 0; i < 32; i++)
    build->plan.at[i] = cursor_u8(input);
  for (size_t i = 0; i < 5; i++)
    build->layout[i] = BASE + 256 * i;
  if (build->kind == RUNTIME_V8) {
    for (size_t i = 0; i < V8_CONSTANT_COUNT; i++)
      v8->constants[i] = cursor_u8(input);
    v8->at = (struct v8_offsets){
        12, 4, 32, 24, 8, 16, 52, 32, cursor_u8(input) & 128, 2, 6, 7, cursor_u8(input) & 1, 16};
  }
}

struct sample {
  uint8_t options;
  struct unwind_registers registers;
  struct unwind_frame native[MOST_FRAMES];
  size_t count;
};

static void take_sample(struct cursor *input, struct sample *sample) {
  sample->registers.known = UINT64_MAX;
  sample->registers.pc = BASE + cursor_u16(input);
  for (size_t i = 0; i < ARCH_REGISTER_COUNT; i++)
    sample->registers.value[i] = BASE + cursor_u16(input) % MEMORY_BYTES;
  uint64_t sp = sample->registers.value[ARCH_SP];
  sample->count = cursor_u8(input) % MOST_FRAMES + 1U;
  for (size_t i = 0; i < sample->count; i++, sp += cursor_u8(input)) {
    uint8_t byte = cursor_u8(input);
    void *modules[] = {&own_module, &own_module, &other_module, &jit_module};
    sample->native[i] = (struct unwind_frame){modules[byte % 4], BASE + byte * UINT64_C(8), sp};
  }
}

static void step_frames(struct runtime_walk *walk, const struct sample *sample) {
  struct stack_copy stack = {memory, BASE, sizeof memory};
  struct unwind_region region;
  struct runtime_cursor cursor = {&region, &stack, .registers = sample->registers};
  for (; cursor.index < sample->count; cursor.index++, cursor.is_return = true) {
    void *module = sample->native[cursor.index].module;
    region = (struct unwind_region){.module = module, .is_jit = module == &jit_module};
    if (runtime_walk_step(walk, &cursor) > RUNTIME_STEP_DONE)
      return;
  }
}

// Native frames keep their order, and every function is one that has a name fit to show.
static void check_merge(struct runtime_walk *walk, const struct sample *sample) {
  struct unwind_frame merged[CAPACITY];
  size_t count = runtime_merge(walk, merged, CAPACITY), next = 0;
  const struct module *names = walk->facts->names->module;
  for (size_t i = 0; i < count; i++) {
    if (merged[i].module != names) {
      while (next < sample->count && memcmp(&merged[i], &sample->native[next], sizeof *merged) != 0)
        next++;
      assert(next++ < sample->count);
      continue;
    }
    uint64_t number = merged[i].address >> RUNTIME_LINE_BITS;
    assert(number < names->functions.count);
    const char *name = (const char *)interner_key(&names->functions, (uint32_t)number) + 4;
    char printable[RUNTIME_NAME_BYTES];
    TEXT_COPY(printable, name);
    text_make_printable(printable);
    assert(strcmp(name, printable) == 0);
  }
}

static void walk_sample(struct runtime_instance *instance, const struct sample *sample) {
  static struct runtime_entry entries[RUNTIME_ENTRIES];
  struct runtime_frame frames[CAPACITY];
  size_t count = runtime_capture_still(&instance->facts.build.plan, 1, &sample->registers,
                                       sample->options & OPTION_THREAD_POINTER ? BASE : 0, entries);
  struct runtime_walk walk = {.module = (void *)&own_module,
                              .time_ns = 1,
                              .shows_native = sample->options & OPTION_NATIVE,
                              .frames = frames,
                              .capacity = CAPACITY};
  for (size_t i = 0; i < MOST_WALKS; i++) {
    runtime_walk_begin(&walk, instance, entries, MIN(count, MOST_ENTRIES) * sizeof *entries);
    step_frames(&walk, sample);
    runtime_walk_end(&walk, sample->native, sample->count, sample->options & OPTION_WHOLE,
                     &jit_module);
    if (!walk.is_waiting) {
      check_merge(&walk, sample);
      return;
    }
    runtime_facts_send(walk.facts, 1, walk.time_ns);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static const char letters[] = "pjvrh"; // in the order of their kinds
  struct cursor input = cursor_make(data, size);
  const char *letter = memchr(letters, cursor_u8(&input), sizeof letters - 1);
  if (!letter)
    return 0;
  helper_calls_run_in_place();
  struct sample sample = {cursor_u8(&input)};
  struct runtime_build build = {(enum runtime_kind)(letter - letters + 1), true, true,
                                .code_start = BASE, .code_end = BASE + KIB};
  for (size_t i = 0; i < RUNTIME_MOST_SYMBOLS; i++)
    build.symbols[i] = (struct runtime_symbol){BASE + 8 * i, 512};
  take_layout(&input, &build);
  take_sample(&input, &sample);
  memset(memory, 0, sizeof memory);
  memcpy(memory, input.at, MIN(cursor_left(&input), sizeof memory));
  reads_left = MOST_READS;
  runtime_memory_open(1);
  if (sample.options & OPTION_ATTACH)
    runtime_attach(runtime_of_kind(build.kind), &build);
  struct runtime_instance *instance = runtime_instance_new(&build, 1);
  walk_sample(instance, &sample);
  runtime_instance_free(instance);
  return 0;
}
