// libFuzzer's settings, and mutations that keep the steps of a script whole. A changed byte alone
// often shifts the meaning of every step after it.
#include "base/hash.h"
#include "fuzz/protocol/kernel/kernel.h"
#include "fuzz/protocol/script.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
                                 size_t other_size, uint8_t *out, size_t most, unsigned seed);

struct span {
  size_t start, size;
};

static uint64_t random_state;

static size_t random_below(size_t limit) {
  return hash_u64(++random_state) % limit;
}

// Puts our defaults ahead of the user's flags. With this many edges, libFuzzer's entropic schedule
// takes more time than the inputs do.
int LLVMFuzzerInitialize(int *argc, char ***argv) {
  static char defaults[][16] = {"-entropic=0", "-len_control=0", "-max_len=1024"};
  static char **words;
  words = zeroed(((size_t)*argc + ARRAY_SIZE(defaults) + 1) * sizeof *words);
  words[0] = (*argv)[0];
  for (size_t i = 0; i < ARRAY_SIZE(defaults); i++)
    words[i + 1] = defaults[i];
  memcpy(words + 1 + ARRAY_SIZE(defaults), *argv + 1, (size_t)(*argc - 1) * sizeof *words);
  *argc += (int)ARRAY_SIZE(defaults);
  *argv = words;
  return 0;
}

// From one to `most` steps in a row, or none at the script's end.
static struct span choose_steps(const uint8_t *data, size_t size, size_t most) {
  size_t starts[SCRIPT_STEPS + 1], count = 0;
  struct cursor script = cursor_make(data, size);
  cursor_u8(&script);
  for (; count < SCRIPT_STEPS && cursor_left(&script); script_skip_step(&script))
    starts[count++] = size - cursor_left(&script);
  starts[count] = size - cursor_left(&script);
  size_t first = random_below(count + 1), end = first + 1 + random_below(most);
  return (struct span){starts[first], starts[MIN(end, count)] - starts[first]};
}

static size_t insert(uint8_t *data, size_t size, size_t most, size_t at, const uint8_t *bytes,
                     size_t count) {
  if (size + count > most)
    return size;
  memmove(data + at + count, data + at, size - at);
  memcpy(data + at, bytes, count);
  return size + count;
}

static size_t insert_new_step(uint8_t *data, size_t size, size_t most, size_t at) {
  uint8_t step[32];
  for (size_t i = 0; i < sizeof step; i++)
    step[i] = (uint8_t)random_below(random_below(2) ? 8 : 256);
  step[0] = (uint8_t)random_below(random_below(2) ? SCRIPT_STEP_KINDS : 256);
  if (!random_below(3))
    step[0] = random_below(2) ? SCRIPT_FAIL_ALLOCATION : SCRIPT_FAIL_CALL;
  struct cursor script = cursor_make(step, sizeof step);
  script_skip_step(&script);
  return script.failed ? size
                       : insert(data, size, most, at, step, sizeof step - cursor_left(&script));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
  random_state = (uint64_t)seed << 16;
  size_t choice = random_below(8);
  if (size < 2 || choice < 2)
    return LLVMFuzzerMutate(data, size, most);
  struct span span = choose_steps(data, size, choice == 2 ? 4 : 1);
  if (choice == 2) {
    memmove(data + span.start, data + span.start + span.size, size - span.start - span.size);
    return size - span.size;
  }
  if (choice > 4 || !span.size)
    return insert_new_step(data, size, most, span.start);
  if (choice == 3)
    data[span.start] ^= (uint8_t)(random_below(2) ? SCRIPT_HURRY : random_below(4) << 5);
  else
    data[random_below(8) ? span.start + span.size - 1 - random_below(span.size) : 0] =
        (uint8_t)random_below(256);
  return size;
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
                                 size_t other_size, uint8_t *out, size_t most, unsigned seed) {
  random_state = (uint64_t)seed << 16;
  if (size > most)
    return 0;
  memcpy(out, data, size);
  struct span taken = choose_steps(other, other_size, 12);
  if (!random_below(2) && other_size)
    taken = (struct span){1, taken.start + taken.size - 1};
  return insert(out, size, most, choose_steps(data, size, 1).start, other + taken.start,
                taken.size);
}
