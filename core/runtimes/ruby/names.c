// A Ruby frame's name, file and lines, read in a helper.
#include "runtimes/ruby/ruby.h"
#include <stdio.h>

// Limit: instruction words of one Ruby method or file. Past it: the rest have no line.
#define LIMIT_RUBY_CODE_WORDS (256 * KIB)

enum {
  NAME_BYTES = RUNTIME_NAME_BYTES / 2,
  // Symbols are numbered, and their names kept in arrays of this many pairs.
  NAMES_IN_UNIT = 512,
  LAST_OPERATOR = 255, // the numbers of all others are shifted
  MOST_CLASS_VARIABLES = 64,
  IS_FROZEN = 0x800,
  // The index of lines counts the rows before each position. It has the first counts themselves,
  // and then a bit for each position, in blocks.
  DIRECT_POSITIONS = 54,
  DIRECT_BYTES = 48,
  BLOCK_POSITIONS = 512,
  BLOCK_BYTES = 80,
  BLOCK_BITS = 16,
  ROW_BYTES = 12,
};

static bool read_string(const uint16_t *at, uint64_t string, char *out, size_t out_size) {
  struct runtime_text text;
  return ruby_string(at, string, &text) &&
         runtime_read_text(out, out_size, text.address, text.size);
}

bool ruby_read_name(const uint16_t *at, uint64_t names, uint64_t id, char *out, size_t out_size) {
  uint64_t number = id > LAST_OPERATOR ? id >> 4 : id, units = ruby_elements(names);
  uint64_t pairs = units ? ruby_elements(runtime_read_word(units + number / NAMES_IN_UNIT * 8)) : 0;
  return pairs &&
         read_string(at, runtime_read_word(pairs + number % NAMES_IN_UNIT * 16), out, out_size);
}

static uint64_t flags_of(uint64_t object) {
  return object % 8 ? 0 : runtime_read_word(object);
}

// Before 3.3, a class's path and a singleton's object are instance variables.
static uint64_t class_variable(const struct runtime_build *build, uint64_t class,
                               const char *name) {
  const uint16_t *at = build->plan.at;
  if (at[RB_VERSION] == 32) // each is set as the class is made, and so comes first
    return runtime_read_word(runtime_read_word(class + 32));
  uint64_t table = runtime_read_word(runtime_read_word(class + 24) + 8);
  uint64_t count = runtime_read_word(table + 40), rows = runtime_read_word(table + 48);
  uint64_t names = runtime_read_word(ruby_layout_of(build)->names);
  char key[16];
  for (uint64_t i = 0; i < MIN(count, MOST_CLASS_VARIABLES); i++)
    if (ruby_read_name(at, names, runtime_read_word(rows + 24 * i + 8), key, sizeof key) &&
        strcmp(key, name) == 0)
      return runtime_read_word(rows + 24 * i + 16);
  return 0;
}

// `Cart#`, `Cart.` for a method of the class itself, or nothing if the class has no name.
static void read_prefix(const struct runtime_build *build, uint64_t class, char out[NAME_BYTES]) {
  const uint16_t *at = build->plan.at;
  uint64_t flags = flags_of(class);
  bool is_singleton = (flags & RB_TYPE_MASK) == RB_TYPE_CLASS && (flags & at[RB_SINGLETON_FLAG]);
  if (is_singleton)
    class = at[RB_CLASS_ATTACHED] ? runtime_read_word(class + at[RB_CLASS_ATTACHED])
                                  : class_variable(build, class, "__attached__");
  uint64_t type = flags_of(class) & RB_TYPE_MASK, path = 0;
  if (type == RB_TYPE_CLASS || type == RB_TYPE_MODULE)
    path = at[RB_CLASS_PATH] ? runtime_read_word(class + at[RB_CLASS_PATH])
                             : class_variable(build, class, "__classpath__");
  if ((flags_of(path) & IS_FROZEN) && read_string(at, path, out, NAME_BYTES - 1) && out[0] != '#')
    memcpy(strchr(out, 0), is_singleton ? "." : "#", 2);
  else
    out[0] = 0;
}

// A frame's position is just after the instruction that it is at.
static void add_lines(const uint16_t *at, uint64_t body, struct runtime_answer *answer) {
  uint64_t table = body + at[RB_BODY_LINES];
  uint64_t rows = runtime_read_word(table), row_count = runtime_read_uint(table + 16, 4);
  uint64_t index = runtime_read_word(table + 24),
           words = runtime_read_uint(body + RB_BODY_WORDS, 4);
  uint64_t rank = 0, last_rank = 0, bits = 0;
  for (uint32_t position = 0; position < MIN(words, LIMIT_RUBY_CODE_WORDS); position++) {
    uint64_t later = position - (uint64_t)DIRECT_POSITIONS;
    if (row_count == 1) {
      rank = 1;
    } else if (position < DIRECT_POSITIONS) {
      rank = runtime_read_word(index + position / 9 * UINT64_C(8)) >> position % 9 * 7 & 0x7f;
    } else {
      if (later % 64 == 0)
        bits = runtime_read_word(index + DIRECT_BYTES + later / BLOCK_POSITIONS * BLOCK_BYTES +
                                 BLOCK_BITS + later % BLOCK_POSITIONS / 8);
      rank += bits >> later % 64 & 1;
    }
    if (rank != last_rank && rank && rank <= row_count)
      runtime_answer_line(answer, 0, position ? position + 1 : 0,
                          (uint32_t)runtime_read_uint(rows + (rank - 1) * ROW_BYTES, 4));
    last_rank = rank;
  }
  if (words > LIMIT_RUBY_CODE_WORDS)
    runtime_answer_line(answer, 0, LIMIT_RUBY_CODE_WORDS, 0);
}

// Leaves its method's class and name in `progress`, and its body loaded.
static bool is_unchanged(const uint16_t *at, const struct runtime_question *question,
                         struct runtime_progress *progress) {
  *progress = (struct runtime_progress){0};
  uint64_t cookie = ruby_identify_method(progress, question->hints[0]);
  if (question->object)
    cookie = ruby_identify(at, progress, question->object, cookie,
                           question->hints[1] & RB_FRAME_IS_BY_NAMES);
  return cookie == question->cookie;
}

static bool add_code(const uint16_t *at, struct runtime_progress *progress, uint64_t body,
                     const char *prefix, struct runtime_answer *answer) {
  const struct runtime_text *texts = progress->texts;
  char label[NAME_BYTES], file[RUNTIME_NAME_BYTES], name[RUNTIME_NAME_BYTES];
  if (!ruby_texts(at, progress) ||
      !runtime_read_text(label, sizeof label, texts[0].address, texts[0].size) ||
      !runtime_read_text(file, sizeof file, texts[1].address, texts[1].size))
    return false;
  // As in `rescue in block (2 levels) in Cart#price`.
  const char *method = label;
  for (const char *in; (in = strstr(method, " in "));)
    method = in + strlen(" in ");
  bool is_method =
      method[0] != '<' || method[strlen(method) - 1] != '>' || strcmp(method, "<=>") == 0;
  snprintf(name, sizeof name, "%.*s%s%s", (int)(method - label), label, is_method ? prefix : "",
           method);
  uint32_t first_line = step_u32(progress, RB_BODY_FIRST_LINE) >> (at[RB_VERSION] == 31);
  runtime_answer_function(answer, name, file, first_line, 0);
  add_lines(at, body, answer);
  return true;
}

static bool add_c_method(const struct runtime_build *build, uint64_t id, const char *prefix,
                         struct runtime_answer *answer) {
  char own[NAME_BYTES], name[RUNTIME_NAME_BYTES];
  if (!ruby_read_name(build->plan.at, runtime_read_word(ruby_layout_of(build)->names), id, own,
                      sizeof own))
    return false;
  snprintf(name, sizeof name, "%s%s", prefix, own);
  runtime_answer_function(answer, name, "", 0, 0);
  return true;
}

bool ruby_answer(const struct runtime_build *build, const struct runtime_question *question,
                 struct runtime_answer *answer) {
  const uint16_t *at = build->plan.at;
  struct runtime_progress progress;
  if (!is_unchanged(at, question, &progress))
    return false;
  char prefix[NAME_BYTES];
  read_prefix(build, progress.slot[RB_OWNER], prefix);
  bool is_read = question->object ? add_code(at, &progress, question->object, prefix, answer)
                                  : add_c_method(build, progress.slot[RB_NAME], prefix, answer);
  runtime_memory_forget();
  return is_read && is_unchanged(at, question, &progress);
}
