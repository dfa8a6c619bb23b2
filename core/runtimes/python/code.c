// A code object's name, file and lines, read in a helper.
#include "base/cursor.h"
#include "runtimes/answer.h"
#include "runtimes/python/python.h"

// Limit: a Python function's table of lines, as the interpreter stores it. Past it: its frames have
// no line.
#define LIMIT_PYTHON_LINE_TABLE_BYTES (4 * MIB)

// A freed object keeps most of its fields, while the strings that they name are reused.
static bool is_alive(const uint16_t *at, uint64_t object) {
  if (at[PY_IS_FREE_THREADED])
    return runtime_read_uint(object + 12, 4) || runtime_read_word(object + 16) >> 2;
  // The allocator keeps a pointer, or zero, in place of the count of references.
  uint64_t count = runtime_read_word(object);
  return (uint32_t)count && !(uint16_t)(count >> 32);
}

static uint32_t step_line(uint32_t line, int64_t step) {
  return (uint32_t)(line + step);
}

// co_lnotab: pairs of steps, in position and then in line.
static void add_lines_3_8(struct runtime_answer *answer, struct cursor table, uint32_t line) {
  for (uint32_t position = 0;; line = step_line(line, (int8_t)cursor_u8(&table))) {
    runtime_answer_line(answer, 0, position, line);
    if (cursor_left(&table) < 2)
      return;
    position += cursor_u8(&table);
  }
}

// Pairs of a range's length and the step to its line.
static void add_lines_3_10(struct runtime_answer *answer, struct cursor table, uint32_t line) {
  for (uint32_t position = 0; cursor_left(&table) >= 2;) {
    uint8_t length = cursor_u8(&table);
    int8_t step = (int8_t)cursor_u8(&table);
    line = step == INT8_MIN ? line : step_line(line, step);
    if (length)
      runtime_answer_line(answer, 0, position, line);
    position += length;
  }
}

static uint32_t take_signed(struct cursor *table) {
  uint32_t value = 0;
  uint8_t byte = 64;
  for (unsigned shift = 0; shift < 32 && (byte & 64); shift += 6) {
    byte = cursor_u8(table);
    value |= (uint32_t)(byte & 63) << shift;
  }
  return value & 1 ? -(value >> 1) : value >> 1;
}

// Entries of any length, each starting with the only byte that has its top bit set. That holds the
// entry's form and its number of instructions. Code with no line gets the one before it.
static void add_lines_3_11(struct runtime_answer *answer, struct cursor table, uint32_t line) {
  enum {
    ONE_LINE = 10,
    NO_COLUMNS = 13,
    LONG = 14,
  };
  for (uint32_t position = 0; cursor_left(&table);) {
    uint8_t head = cursor_u8(&table), form = head >> 3 & 15;
    if (!(head & 128))
      continue;
    if (form == NO_COLUMNS || form == LONG)
      line += take_signed(&table);
    else if (form >= ONE_LINE && form < NO_COLUMNS)
      line += form - (uint32_t)ONE_LINE;
    runtime_answer_line(answer, 0, position, line);
    position += 2 * ((head & 7U) + 1);
  }
}

static void add_lines(const uint16_t *at, uint64_t bytes, uint32_t first_line,
                      struct runtime_answer *answer) {
  uint64_t size = runtime_read_word(bytes + at[PY_BYTES_SIZE]);
  AUTO_FREE uint8_t *data = size <= LIMIT_PYTHON_LINE_TABLE_BYTES ? malloc(size + 1) : NULL;
  if (!data || runtime_read(data, (uint32_t)size, bytes + at[PY_BYTES_DATA]) != 0)
    return;
  struct cursor table = cursor_make(data, size);
  if (at[PY_MINOR] < 10)
    add_lines_3_8(answer, table, first_line);
  else if (at[PY_MINOR] == 10)
    add_lines_3_10(answer, table, first_line);
  else
    add_lines_3_11(answer, table, first_line);
}

bool python_answer(const struct runtime_build *build, const struct runtime_question *question,
                   struct runtime_answer *answer) {
  const uint16_t *at = build->plan.at;
  uint64_t code = question->object;
  char name[RUNTIME_NAME_BYTES], file[RUNTIME_NAME_BYTES];
  struct runtime_progress progress = {0};
  struct runtime_entry entry = {.object = code};
  if (!python_identify(at, &progress, &entry) || entry.cookie != question->cookie ||
      !python_read_string(at, progress.slot[PY_NAME], name) ||
      !python_read_string(at, progress.slot[PY_FILE], file))
    return false;
  uint32_t first_line = (uint32_t)progress.slot[PY_FIRST_LINE];
  add_lines(at, runtime_read_word(code + at[PY_CODE_LINES]), first_line, answer);
  // 3.13 returns from every __init__ through a frame of its own, which is no function.
  if (strcmp(file, "__init__") != 0)
    runtime_answer_function(answer, name, file, first_line, 0);
  char qualname[RUNTIME_NAME_BYTES];
  if (at[PY_MINOR] < PY_FIRST_WITH_QUALNAME && answer->function_count &&
      python_find_qualname(at, code, question->hints[0], name, file, qualname))
    runtime_answer_function(answer, qualname, file, first_line, 0);
  runtime_memory_renew();
  runtime_memory_forget();
  // It may have been replaced while it was read.
  progress = (struct runtime_progress){0};
  return is_alive(at, code) && python_identify(at, &progress, &entry) &&
         entry.cookie == question->cookie;
}
