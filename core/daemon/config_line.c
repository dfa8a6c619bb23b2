#include "daemon/config_line.h"

#include "base/text.h"
#include <ctype.h>
#include <errno.h>
#include <string.h>

// Text that is pasted from a page brings no-break spaces and curly quotes with it.
static const char *const spaces[] = {" ", "\t", "\f", "\v", "\u00a0", "\u200b", "\ufeff"};
static const struct {
  const char *open, *close;
} quotes[] = {{"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};

static size_t space_length(const char *text) {
  for (size_t i = 0; i < ARRAY_SIZE(spaces); i++)
    if (text_starts_with(text, spaces[i]))
      return strlen(spaces[i]);
  return 0;
}

static char *spaces_skip(char *text) {
  for (size_t length; (length = space_length(text));)
    text += length;
  return text;
}

static bool is_comment_or_end(const char *text) {
  return !*text || *text == '#' || *text == ';';
}

// Cuts the spaces around `text` and a comment that follows a space, and makes the other spaces
// plain.
static char *bare_take(char *text) {
  char *out = text, *end = text;
  for (const char *at = text; *at;) {
    size_t length = space_length(at);
    if (!length) {
      *out++ = *at++;
      end = out;
      continue;
    }
    at += length;
    if (is_comment_or_end(at))
      break;
    if (out > text)
      *out++ = ' ';
  }
  *end = 0;
  return text;
}

static int value_take(char *text, const char **value, struct error *error) {
  char *start = spaces_skip(text);
  for (size_t i = 0; i < ARRAY_SIZE(quotes); i++) {
    if (!text_starts_with(start, quotes[i].open))
      continue;
    start += strlen(quotes[i].open);
    char *end = strstr(start, quotes[i].close);
    if (!end)
      return ERROR(error, -EINVAL, "the closing %s is missing", quotes[i].close);
    const char *after = spaces_skip(end + strlen(quotes[i].close));
    if (!is_comment_or_end(after))
      return ERROR(error, -EINVAL, "'%.100s' follows the closing quote; quote the whole value",
                   after);
    *end = 0;
    *value = start;
    return 0;
  }
  *value = bare_take(text);
  return 0;
}

static const char *name_fold(char *name) {
  for (char *at = name; *at; at++)
    *at = (char)(*at == '_' ? '-' : tolower((unsigned char)*at));
  return name;
}

static int section_parse(char *text, struct config_line *line, struct error *error) {
  char *end = strchr(text, ']');
  if (!end || !is_comment_or_end(spaces_skip(end + 1)))
    return ERROR(error, -EINVAL, "a section begins with [recorder ID] on a line of its own");
  *end = 0;
  char *name = spaces_skip(text), *name_end = name;
  while (*name_end && !space_length(name_end))
    name_end++;
  int result = value_take(spaces_skip(name_end), &line->value, error);
  *name_end = 0;
  line->name = name_fold(name);
  return result;
}

char *config_line_take(char **rest) {
  char *line = *rest, *end = line + strcspn(line, "\r\n");
  *rest = *end ? end + (text_starts_with(end, "\r\n") ? 2 : 1) : NULL;
  *end = 0;
  return line;
}

int config_line_parse(char *text, struct config_line *line, struct error *error) {
  *line = (struct config_line){CONFIG_LINE_BLANK, "", ""};
  text = spaces_skip(text);
  if (is_comment_or_end(text))
    return 0;
  line->kind = *text == '[' ? CONFIG_LINE_SECTION : CONFIG_LINE_SETTING;
  if (line->kind == CONFIG_LINE_SECTION)
    return section_parse(text + 1, line, error);
  char *equals = strchr(text, '=');
  if (!equals || equals == text)
    return ERROR(error, -EINVAL, "'%.100s' is not of the form key = value", bare_take(text));
  *equals = 0;
  line->name = name_fold(bare_take(text));
  return value_take(equals + 1, &line->value, error);
}
