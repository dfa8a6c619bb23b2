#include "formats/folded.h"

#include "base/array.h"
#include "base/hash.h"
#include "base/table.h"
#include "base/text.h"
#include "formats/input_limits.h"
#include "profile/ranking.h"
#include <errno.h>
#include <math.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_STACK_NAME "[no stack]"

enum {
  SHOWN_BYTES = 60,
  NUMBER_BYTES = 48,
};

// Part of the window.
struct text {
  const char *at;
  size_t size;
};

// A field of the previous line: where it ended, and the stack that it made.
struct step {
  uint32_t end, stack;
};

struct reader {
  struct profile *profile;
  uint64_t file_size;
  bool has_threads, has_fractions;
  size_t line_number, lines, lines_with_two_counts;

  // A location plus one, by the keyed hash of a field. Comparing the text too would triple the
  // cache misses, against a chance of a collision of one in 10^7 for a million names.
  struct table locations;

  // Lines are mostly sorted, so each shares most of its stack with the one before.
  struct text previous;
  struct step *steps;
  size_t step_count, step_capacity;
  uint32_t thread;

  // "1.000" is a thousand in much of the world.
  size_t grouped_line; // the first with such a count
  bool has_small_whole, rules_out_groups;
};

static void reader_free(struct reader *reader) {
  table_free(&reader->locations);
  free(reader->steps);
}

static bool is_blank(char character) {
  return character == ' ' || (character >= '\t' && character <= '\r');
}

static struct text trim(struct text text) {
  for (; text.size && is_blank(*text.at); text.size--)
    text.at++;
  while (text.size && is_blank(text.at[text.size - 1]))
    text.size--;
  return text;
}

static bool text_is(struct text text, const char *word) {
  return text.size == strlen(word) && memcmp(text.at, word, text.size) == 0;
}

// Cuts off what follows the last blank.
static struct text take_last_word(struct text *line) {
  size_t start = line->size;
  while (start && !is_blank(line->at[start - 1]) && line->size - start < NUMBER_BYTES)
    start--;
  struct text word = {line->at + start, line->size - start};
  *line = trim((struct text){line->at, start});
  return word;
}

// A frame may be a number, but has no blank before it.
static bool ends_in_count(struct text line) {
  size_t start = line.size;
  while (start && (line.at[start - 1] == '.' || (unsigned)(line.at[start - 1] - '0') < 10))
    start--;
  return start && start < line.size && is_blank(line.at[start - 1]) && line.at[start] != '.';
}

// A thread's name may start with '#' too, but then a stack and a count follow.
static bool is_comment(struct text line) {
  return line.at[0] == '#' && !(memchr(line.at, ';', line.size) && ends_in_count(line));
}

// Cuts the first field off `rest`.
static struct text take_field(struct text *rest) {
  const char *end = memchr(rest->at, ';', rest->size);
  struct text field = {rest->at, end ? (size_t)(end - rest->at) : rest->size};
  *rest = (struct text){field.at + field.size + !!end, rest->size - field.size - !!end};
  return trim(field);
}

// Most tools start a line with the root function, and sonde and perf with the thread's name. That
// shows where the second field is one that no function calls. In doubt it is a function: then it
// only adds a row to the tables.
static bool line_has_thread(struct text line) {
  char first[128], second[128];
  take_last_word(&line);
  struct text field = take_field(&line);
  text_copy(first, MIN(field.size + 1, sizeof first), field.at);
  field = take_field(&line);
  text_copy(second, MIN(field.size + 1, sizeof second), field.at);
  if (strcmp(first, "[unnamed]") == 0)
    return true;
  if (name_starts_threads(first) || name_is_offset(first) || strchr(first, '`') ||
      strcmp(first, "[unknown]") == 0 || profile_name_is_marker(first))
    return false;
  bool may_be_comm = strlen(first) < 16 && !strpbrk(first, "<(") && strcmp(first, "main") != 0 &&
                     strcmp(first, "start") != 0;
  return name_starts_threads(second) || profile_name_is_marker(second) ||
         (text_starts_with(second, "ret_from_fork") && !text_starts_with(first, "ret_from_fork")) ||
         (may_be_comm && (strcmp(second, "main") == 0 || name_is_offset(second))) ||
         (*first && text_starts_with(second, first) &&
          text_starts_with(second + strlen(first), "+0x"));
}

static bool starts_with_threads(const char *text) {
  for (size_t size; *text; text += size + !!text[size])
    if ((size = strcspn(text, "\r\n")) && line_has_thread(trim((struct text){text, size})))
      return true;
  return false;
}

static int parse_fraction(struct reader *reader, const char *word, uint64_t *count,
                          struct error *error) {
  char *end;
  double value = strtod(word, &end);
  if (*end || word[strspn(word, "0123456789.eE+-")] || strchr("+-", word[0]))
    return ERROR(error, -EINVAL, "the count \"%.40s\" is not a number such as 12 or 1.5", word);
  size_t whole = strspn(word, "0123456789");
  bool may_be_grouped = whole >= 1 && whole <= 3 && word[0] != '0' && word[whole] == '.' &&
                        strspn(word + whole + 1, "0123456789") == 3 && !word[whole + 4];
  reader->rules_out_groups |= !may_be_grouped;
  if (may_be_grouped && !reader->grouped_line)
    reader->grouped_line = reader->line_number;
  // Beside so many, a fraction is nothing.
  if (!reader->has_fractions && value != floor(value) && value < PROFILE_FRACTION_SCALE) {
    reader->has_fractions = true;
    profile_set_counts(reader->profile, profile_count_in_millionths);
  }
  value = round(value * (reader->has_fractions ? PROFILE_FRACTION_SCALE : 1));
  if (value >= 0x1p63)
    return ERROR(error, -ERANGE, "the count %.40s is too large", word);
  *count = (uint64_t)value;
  return 0;
}

// Cuts the count off the end of `line`.
static int take_count(struct reader *reader, struct text *line, uint64_t *count,
                      struct error *error) {
  struct text whole_line = *line, last = take_last_word(line);
  char word[NUMBER_BYTES + 1];
  *(char *)mempcpy(word, last.at, last.size) = 0;
  int result = text_to_u64(word, INT64_MAX, count);
  if (result == -ERANGE || (result == 0 && last.size == NUMBER_BYTES))
    return ERROR(error, -ERANGE, "the count %.40s is too large", word);
  if (result == 0) {
    *(*count < 1000 ? &reader->has_small_whole : &reader->rules_out_groups) = true;
    if (reader->has_fractions)
      *count = profile_count_in_millionths(&(struct profile_sample){.count = *count});
    return 0;
  }
  if (!line->size || last.size == NUMBER_BYTES || !strpbrk(word, "0123456789") || strchr(word, ';'))
    if (word[strspn(word, "0123456789.")])
      return ERROR(error, -EINVAL, "expected \"root;...;leaf COUNT\", but found \"%.*s%s\"",
                   (int)MIN(whole_line.size, (size_t)SHOWN_BYTES), whole_line.at,
                   whole_line.size > SHOWN_BYTES ? "..." : "");
  return parse_fraction(reader, word, count, error);
}

static uint32_t add_location(struct profile *profile, struct text text) {
  struct profile_line line = {0};
  struct profile_location location = {.mapping = PROFILE_NONE, .lines = &line, .line_count = 1};
  size_t suffix_size = MIN(strlen(FOLDED_KERNEL_SUFFIX), text.size);
  if (text_is((struct text){text.at + text.size - suffix_size, suffix_size},
              FOLDED_KERNEL_SUFFIX)) {
    text.size -= suffix_size;
    location.mapping = profile_add_mapping(
        profile, &(struct profile_mapping){.path = "[kernel]", .code = PROFILE_CODE_KERNEL});
  }
  char name[LIMIT_PROFILE_TEXT_BYTES + 2];
  *(char *)mempcpy(name, text.at, MIN(text.size, sizeof name - 1)) = 0;
  line.function = profile_add_function(profile, &(struct profile_function){.name = name});
  return profile_add_location(profile, &location);
}

static uint32_t add_frame(struct reader *reader, uint32_t caller, struct text name) {
  uint64_t key = hash_bytes_from(hash_secret, name.at, name.size);
  uintptr_t known = (uintptr_t)table_get(&reader->locations, key);
  if (!known) {
    known = add_location(reader->profile, name) + (uintptr_t)1;
    if (table_put(&reader->locations, key, (void *)known) < 0)
      profile_fail(reader->profile);
  }
  return profile_add_stack(reader->profile, caller, (uint32_t)(known - 1));
}

static uint32_t add_thread(struct profile *profile, struct text name) {
  char comm[LIMIT_PROFILE_TEXT_BYTES + 2];
  *(char *)mempcpy(comm, name.at, MIN(name.size, sizeof comm - 1)) = 0;
  return profile_add_thread(profile, &(struct profile_thread){comm});
}

static size_t common_size(struct text a, struct text b) {
  size_t size = MIN(a.size, b.size), same = 0;
  while (same + 16 <= size && memcmp(a.at + same, b.at + same, 16) == 0)
    same += 16;
  while (same < size && a.at[same] == b.at[same])
    same++;
  return same;
}

static int add_path(struct reader *reader, struct text path, uint64_t count, struct error *error) {
  size_t same = common_size(path, reader->previous), depth = reader->step_count;
  while (depth && reader->steps[depth - 1].end >= same)
    depth--;
  size_t start = depth ? reader->steps[depth - 1].end + 1 : 0;
  uint32_t stack = depth ? reader->steps[depth - 1].stack : PROFILE_NONE;
  for (; start <= path.size && !profile_failed(reader->profile); depth++) {
    if (depth > LIMIT_INPUT_STACK_FRAMES)
      return input_check_depth(depth, error);
    if (depth == reader->step_capacity &&
        ARRAY_RESERVE(reader->steps, reader->step_capacity, depth + 1) < 0)
      return ERROR(error, -ENOMEM, "out of memory");
    const char *found = memchr(path.at + start, ';', path.size - start);
    size_t end = found ? (size_t)(found - path.at) : path.size;
    struct text name = trim((struct text){path.at + start, end - start});
    if (!depth && reader->has_threads)
      reader->thread = add_thread(reader->profile, name);
    else if (name.size)
      stack = add_frame(reader, stack, name);
    reader->steps[depth] = (struct step){(uint32_t)end, stack};
    start = end + 1;
  }
  if (stack == PROFILE_NONE && !reader->has_threads)
    stack = add_frame(reader, stack, (struct text){NO_STACK_NAME, strlen(NO_STACK_NAME)});
  profile_add_sample(reader->profile, &(struct profile_sample){reader->thread, stack, "", count});
  int result = input_bound(reader->profile, reader->file_size, error);
  reader->previous = path;
  reader->step_count = result ? 0 : depth;
  return MIN(result, 0);
}

static int read_line(struct reader *reader, struct text line, struct error *error) {
  reader->line_number++;
  line = trim(line);
  if (!line.size || is_comment(line))
    return 0;
  uint64_t count = 0;
  int result = take_count(reader, &line, &count, error);
  reader->lines++;
  reader->lines_with_two_counts += ends_in_count(line);
  return result ?: add_path(reader, line, count, error);
}

// Consumes the whole lines in the window. One ends in LF, CRLF or a lone CR.
static int read_lines(struct reader *reader, struct input_stream *stream, struct error *error) {
  const char *start = buffer_text(&stream->window), *at = start, *end = at + stream->window.size;
  if (stream->window.failed)
    return ERROR(error, -ENOMEM, "out of memory");
  bool has_returns = memchr(at, '\r', stream->window.size);
  while (at < end) {
    const char *stop = has_returns ? at + strcspn(at, "\r\n") : strchrnul(at, '\n');
    if (stop < end && !*stop)
      return ERROR(error, -EINVAL, "line %zu: it has a zero byte", reader->line_number + 1);
    if (stop + 1 >= end && !stream->has_ended)
      break;
    int result = read_line(reader, (struct text){at, (size_t)(stop - at)}, error);
    if (result < 0)
      return ERROR(error, result, "line %zu: %s", reader->line_number, error->message);
    at = stop == end ? end : stop + 1 + (stop[0] == '\r' && stop[1] == '\n');
  }
  buffer_consume(&stream->window, (size_t)(at - start));
  reader->step_count = reader->previous.size = 0;
  if (stream->window.size > LIMIT_INPUT_PIECE_BYTES)
    return ERROR(error, -E2BIG, "line %zu has more than %u MiB, which is the limit",
                 reader->line_number + 1, LIMIT_INPUT_PIECE_BYTES / MIB);
  return input_check_expansion(reader->locations.count, reader->file_size, error);
}

int folded_read(struct profile *profile, struct input_stream *stream, struct error *error) {
  CLEANUP(reader_free) struct reader reader = {profile};
  input_stream_forgo_rewind(stream);
  if (input_stream_starts_with(stream, BYTE_ORDER_MARK))
    buffer_consume(&stream->window, strlen(BYTE_ORDER_MARK));
  reader.has_threads = starts_with_threads(buffer_text(&stream->window));
  if (!reader.has_threads && stream->window.size)
    reader.thread = profile_add_thread(profile, &(struct profile_thread){0});
  int result = 0;
  while (result == 0 && (stream->window.size || !stream->has_ended)) {
    // By doubling, a long line is not searched again for each piece of it.
    size_t wanted = MIN(2 * stream->window.size, LIMIT_INPUT_PIECE_BYTES) + 2;
    result = input_stream_fill(stream, wanted, error);
    reader.file_size = stream->file_size;
    result = result ?: read_lines(&reader, stream, error);
  }
  if (result < 0)
    return result;
  if (reader.lines && reader.lines == reader.lines_with_two_counts)
    return ERROR(error, -EINVAL, "every line has two counts, so %s", INPUT_IS_A_COMPARISON);
  if (reader.grouped_line && reader.has_small_whole && !reader.rules_out_groups)
    return ERROR(error, -EINVAL,
                 "line %zu: the point in its count may mark a fraction or thousands; write 1500, "
                 "or 1.5 or 1.5000",
                 reader.grouped_line);
  profile_set_info(
      profile,
      &(struct profile_info){.count_name = "samples",
                             .count_unit = reader.has_fractions ? PROFILE_FRACTION_UNIT : "count",
                             .lacks_threads = !reader.has_threads});
  return 0;
}
