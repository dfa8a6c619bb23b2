// Call-frame rules without a walk: whole sections of every kind, the instructions of one function,
// and expressions.
// Both ends of a row's range must give the same caller.
#include "fuzz/harness.h"
#include "fuzz/unwind/module.h"
#include "unwind/expression.h"
#include "unwind/table.h"
#include <assert.h>

enum {
  CODE_BYTES = 256,
  STACK = 0x7f000000,
  STACK_WORDS = 32,
};

// Registers and stack words all point into the stack. One register is unknown.
struct thread {
  uint64_t words[STACK_WORDS];
  struct stack_copy stack;
  struct unwind_registers registers;
};

static void thread_init(struct thread *thread) {
  for (size_t i = 0; i < STACK_WORDS; i++)
    thread->words[i] = STACK + (i + 3) * 8;
  thread->stack = (struct stack_copy){(const uint8_t *)thread->words, STACK, sizeof thread->words};
  arch_registers_from_sp_pc(&thread->registers, STACK, MODULE_CODE);
  for (unsigned number = 0; number < ARCH_RETURN_ADDRESS - 1; number++)
    if (number != ARCH_SP) {
      thread->registers.value[number] = STACK + number * 8;
      thread->registers.known |= register_bit(number);
    }
}

static void run_expression(const uint8_t *data, size_t size) {
  struct thread thread;
  thread_init(&thread);
  struct expression_frame frame = {&thread.registers, &thread.stack, 0x1000};
  uint64_t first = STACK, result;
  expression_run(cursor_make(data, size), &frame, NULL, &result);
  thread.stack.red_zone_guess = STACK;
  expression_run(cursor_make(data, size), &frame, &first, &result);
}

struct outcome {
  enum lookup found;
  enum step step;
  uint64_t start, end;
  struct unwind_registers caller;
};

static struct outcome look_up(struct unwind_table *table, struct cfi_reader *reader,
                              uint64_t address) {
  struct outcome outcome = {0};
  struct row row;
  reader->work = 0;
  while ((outcome.found = table_find_row(table, reader, QUESTION_RULE, address, &row)) ==
         LOOKUP_AGAIN)
    continue;
  assert(row.start <= address && address < row.end);
  outcome.start = row.start;
  outcome.end = row.end;
  if (outcome.found != LOOKUP_FOUND)
    return outcome;
  struct thread thread;
  thread_init(&thread);
  outcome.caller = thread.registers;
  outcome.step = row_apply(&row, &thread.stack, 0, &outcome.caller);
  assert(outcome.step == STEP_DONE ||
         memcmp(&outcome.caller, &thread.registers, sizeof thread.registers) == 0);
  return outcome;
}

// Rows are cached by their range, so in a sound section all of a range must have the same caller.
static void look_up_all(struct module_parts parts, bool is_sound) {
  static const uint8_t code[CODE_BYTES];
  static struct cfi_reader reader;
  if (!reader.blocks)
    reader.blocks = block_cache_new();
  parts.code = cursor_make(code, sizeof code);
  struct test_module module = test_module_open(&parts);
  struct unwind_table *table = unwind_table_new(module.file, NULL);
  for (uint64_t address = MODULE_CODE; address < MODULE_CODE + CODE_BYTES;) {
    struct outcome first = look_up(table, &reader, address);
    struct outcome last = look_up(table, &reader, first.end - 1);
    assert(!is_sound ||
           (first.found == last.found && first.step == last.step &&
            first.caller.pc == last.caller.pc && first.caller.known == last.caller.known &&
            first.caller.value[ARCH_SP] == last.caller.value[ARCH_SP]));
    address = first.found == LOOKUP_BAD ? address + 32 : first.end;
  }
  unwind_table_free(table);
  test_module_close(&module);
}

static void run_instructions(const uint8_t *data, size_t size) {
  struct cursor input = cursor_make(data, size), common = input_piece(&input);
  AUTO_BUFFER struct buffer rules = {0};
  eh_frame_append(&rules, common, input, MODULE_CODE + 16, CODE_BYTES - 32, size % 2);
  look_up_all((struct module_parts){.rules = cursor_make(rules.data, rules.size)}, true);
}

static void run_section(const uint8_t *data, size_t size) {
  struct cursor input = cursor_make(data, size);
  struct module_parts parts = {.section = cursor_u8(&input) % MODULE_SECTION_COUNT};
  parts.index = input_piece(&input);
  parts.rules = input;
  look_up_all(parts, false);
}

HARNESS_OF_PARTS({'x', run_expression}, {'i', run_instructions}, {'s', run_section})
