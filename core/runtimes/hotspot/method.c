// A Java method's name, file and lines. None of these is in the Java heap, so none moves.
#include "base/text.h"
#include "runtimes/hotspot/hotspot.h"
#include "runtimes/memory.h"
#include <stdio.h>

enum {
  HAS_LINES = 1, // among a ConstMethod's flags
  MOST_LINES = UINT16_MAX,
  // From this version, no byte of a compressed number is zero.
  FIRST_WITHOUT_ZEROS = 20,
};

uint32_t hotspot_take_number(const struct hotspot_layout *layout, uint64_t *address) {
  uint32_t sum = 0, excluded = layout->major >= FIRST_WITHOUT_ZEROS;
  for (unsigned i = 0; i < 5; i++) {
    uint32_t byte = (uint32_t)runtime_read_uint((*address)++, 1);
    sum += (byte - excluded) << 6 * i;
    if (byte < 192)
      break;
  }
  return sum;
}

static uint32_t take_signed(const struct hotspot_layout *layout, uint64_t *address) {
  uint32_t value = hotspot_take_number(layout, address);
  return value >> 1 ^ -(value & 1);
}

// The table follows the bytecode. Its rows are steps, in any order.
static struct runtime_line *read_lines(const struct hotspot_layout *layout, uint64_t constant,
                                       size_t *count) {
  static struct runtime_line rows[MOST_LINES];
  *count = 0;
  if (!(hotspot_read(layout, constant, CONST_FLAGS) & HAS_LINES))
    return rows;
  uint64_t at = constant + layout->fields[CONST_SIZE].offset +
                hotspot_read(layout, constant, CONST_CODE_BYTES);
  struct runtime_line row = {0};
  for (uint32_t byte; *count < MOST_LINES && (byte = (uint32_t)runtime_read_uint(at++, 1));) {
    row.position += byte == 0xff ? take_signed(layout, &at) : byte >> 3;
    row.line += byte == 0xff ? take_signed(layout, &at) : byte & 7;
    rows[(*count)++] = row;
  }
  return rows;
}

static bool read_symbol(const struct hotspot_layout *layout, uint64_t symbol, char *out,
                        size_t size) {
  uint64_t length = hotspot_read(layout, symbol, SYMBOL_LENGTH);
  return length &&
         runtime_read_text(out, size, symbol + layout->fields[SYMBOL_BODY].offset, length);
}

static uint64_t pool_slot(const struct hotspot_layout *layout, uint64_t pool, uint64_t index) {
  return pool + layout->fields[POOL_SIZE].offset + 8 * index;
}

// The package's folder, and the file that the class names.
static void read_file(const struct hotspot_layout *layout, uint64_t pool, const char *class,
                      char out[RUNTIME_NAME_BYTES]) {
  uint64_t index = hotspot_read(layout, pool, POOL_SOURCE_FILE) |
                   hotspot_read(layout, hotspot_read(layout, pool, POOL_HOLDER), KLASS_SOURCE_FILE);
  const char *slash = strrchr(class, '/');
  size_t folder = slash ? (size_t)(slash + 1 - class) : 0;
  memcpy(out, class, folder);
  if (!index || !read_symbol(layout, runtime_read_word(pool_slot(layout, pool, index)),
                             out + folder, RUNTIME_NAME_BYTES - folder))
    out[0] = 0;
}

// The code that the JVM generates to call a method handle, which its own stack traces leave out.
static bool is_hidden(const char *class) {
  return text_starts_with(class, "java/lang/invoke/") &&
         (strstr(class, "/LambdaForm$") || text_ends_with(class, "$Holder")) &&
         !strstr(class, "$Name");
}

bool hotspot_add_method(const struct hotspot_layout *layout, uint64_t method, int32_t index,
                        struct runtime_answer *answer) {
  uint64_t constant = hotspot_read(layout, method, METHOD_CONST);
  uint64_t pool = hotspot_read(layout, constant, CONST_POOL);
  uint64_t holder = hotspot_read(layout, pool, POOL_HOLDER);
  uint64_t slot = pool_slot(layout, pool, hotspot_read(layout, constant, CONST_NAME));
  char class[RUNTIME_NAME_BYTES / 2], own[RUNTIME_NAME_BYTES / 2];
  if (!read_symbol(layout, hotspot_read(layout, holder, KLASS_NAME), class, sizeof class) ||
      !read_symbol(layout, runtime_read_word(slot), own, sizeof own))
    return false;
  if (is_hidden(class))
    return true;
  // A lambda's class is named after its address, which differs in each run.
  char *address = strstr(class, "+0x");
  if (address)
    *address = 0;
  char name[RUNTIME_NAME_BYTES], file[RUNTIME_NAME_BYTES];
  read_file(layout, pool, class, file);
  snprintf(name, sizeof name, "%s.%s", class, own);
  for (char *slash = name; (slash = strchr(slash, '/'));)
    *slash = '.';

  size_t count;
  const struct runtime_line *rows = read_lines(layout, constant, &count);
  struct runtime_line best = {0};
  for (size_t i = 0; i < count; i++)
    if (rows[i].position <= (uint32_t)MAX(index, 0) && rows[i].position >= best.position)
      best = rows[i];
  runtime_answer_function(answer, name, file, count ? rows[0].line : 0, best.line);
  return true;
}

static int compare_rows(const void *a, const void *b) {
  const struct runtime_line *left = a, *right = b;
  return (left->position > right->position) - (left->position < right->position);
}

// By its end: its start holds a count of references, and generated names differ last.
static void guard_symbol(const struct hotspot_layout *layout, uint64_t slot,
                         struct runtime_answer *answer) {
  uint64_t symbol = runtime_answer_guard(answer, slot);
  uint64_t length = hotspot_read(layout, symbol, SYMBOL_LENGTH);
  runtime_answer_guard(answer, symbol + layout->fields[SYMBOL_BODY].offset + MAX(length, 8) - 8);
}

bool hotspot_answer_method(const struct hotspot_layout *layout, uint64_t method,
                           struct runtime_answer *answer) {
  // A class that is loaded after another was unloaded can get all of the same addresses.
  const struct hotspot_member *fields = layout->fields;
  uint64_t constant = runtime_answer_guard(answer, method + fields[METHOD_CONST].offset);
  uint64_t pool = runtime_answer_guard(answer, constant + fields[CONST_POOL].offset);
  uint64_t holder = runtime_answer_guard(answer, pool + fields[POOL_HOLDER].offset);
  uint16_t name = (uint16_t)runtime_answer_guard(answer, constant + fields[CONST_NAME].offset);
  guard_symbol(layout, pool_slot(layout, pool, name), answer);
  guard_symbol(layout, holder + fields[KLASS_NAME].offset, answer);
  if (!hotspot_add_method(layout, method, 0, answer))
    return false;

  struct hotspot_range code = {constant + fields[CONST_SIZE].offset};
  code.end = code.start + hotspot_read(layout, constant, CONST_CODE_BYTES);
  buffer_append(&answer->payload, &code, sizeof code);
  size_t count;
  struct runtime_line *rows = read_lines(layout, constant, &count);
  qsort(rows, count, sizeof *rows, compare_rows);
  for (size_t i = 0; i < count; i++)
    runtime_answer_line(answer, sizeof code, rows[i].position, rows[i].line);
  return true;
}
