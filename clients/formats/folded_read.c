#include "formats/folded.h"

#include "base/text.h"
#include "formats/input.h"
#include <errno.h>
#include <string.h>

static const char digits[] = "0123456789";

// Cuts the line off the front of `*text`. It ends in LF, CRLF or a lone CR.
static char *take_line(char **text) {
  char *line = *text, *end = line + strcspn(line, "\r\n");
  *text = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != 0);
  *end = 0;
  return text_trim(line);
}

// What follows the last blank, or NULL.
static char *last_word(char *line) {
  for (char *at = line + strlen(line); at > line; at--)
    if (at[-1] == ' ' || at[-1] == '\t')
      return at;
  return NULL;
}

static bool is_number(const char *word) {
  return word && *word && !word[strspn(word, digits)];
}

// A thread's name may start with '#' too, but then a stack and a count follow.
static bool is_comment(char *line) {
  return line[0] == '#' && !(strchr(line, ';') && is_number(last_word(line)));
}

// Cuts the count off the end of `line`.
static int take_count(char *line, uint64_t *count, struct error *error) {
  char *word = last_word(line);
  if (!word || !strpbrk(word, digits) || strchr(word, ';'))
    return ERROR(error, -EINVAL, "expected \"thread;root;...;leaf COUNT\", but found \"%.60s%s\"",
                 line, strlen(line) > 60 ? "..." : "");
  word[-1] = 0;
  char *fraction = word + strspn(word, digits);
  // "1.000" is a thousand in much of the world.
  if (strcmp(fraction, ".0") == 0 || strcmp(fraction, ".00") == 0)
    *fraction = 0;
  int result = text_to_u64(word, INT64_MAX, count);
  if (result == -ERANGE)
    return ERROR(error, result, "the count %.40s is too large", word);
  if (result < 0)
    return ERROR(error, result, "the count \"%.40s\" is not a whole number in plain digits", word);
  return 0;
}

static uint32_t add_frame(struct profile *profile, char *name) {
  struct profile_line line = {0};
  struct profile_location location = {.mapping = PROFILE_NONE, .lines = &line, .line_count = 1};
  if (text_ends_with(name, FOLDED_KERNEL_SUFFIX)) {
    name[strlen(name) - strlen(FOLDED_KERNEL_SUFFIX)] = 0;
    location.mapping = profile_add_mapping(
        profile, &(struct profile_mapping){.path = "[kernel]", .code = PROFILE_CODE_KERNEL});
  }
  line.function = profile_add_function(profile, &(struct profile_function){.name = name});
  return profile_add_location(profile, &location);
}

static int add_path(struct profile *profile, char *path, uint64_t count, struct error *error) {
  struct profile_thread thread = {.comm = text_trim(strsep(&path, ";"))};
  struct profile_sample sample = {
      .thread = profile_add_thread(profile, &thread), .stack = PROFILE_NONE, .count = count};
  while (path) {
    char *name = text_trim(strsep(&path, ";"));
    if (*name)
      sample.stack = profile_add_stack(profile, sample.stack, add_frame(profile, name));
    int result = input_check_limits(profile, error);
    if (result < 0)
      return result;
  }
  profile_add_sample(profile, &sample);
  return input_check_limits(profile, error);
}

int folded_read(struct profile *profile, char *text, struct error *error) {
  size_t lines = 0, lines_with_two_counts = 0;
  for (size_t number = 1; *text; number++) {
    char *line = take_line(&text);
    if (!*line || is_comment(line))
      continue;
    uint64_t count;
    int result = take_count(line, &count, error);
    if (result == 0) {
      line = text_trim(line);
      lines++;
      lines_with_two_counts += is_number(last_word(line));
      result = add_path(profile, line, count, error);
    }
    if (result < 0)
      return ERROR(error, result, "line %zu: %s", number, error->message);
  }
  if (lines && lines == lines_with_two_counts)
    return ERROR(error, -EINVAL, "every line has two counts, so %s", INPUT_IS_A_COMPARISON);
  return 0;
}
