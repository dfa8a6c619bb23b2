#include "latency/pattern.h"

#include "base/text.h"
#include "symbols/demangle.h"
#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>

// As in Go's main.(*Cart).Price, C++'s operator*, and a parameter that is a pointer.
static bool is_wildcard(const char *text, const char *at) {
  bool is_in_parentheses = false;
  for (const char *before = text; before < at; before++)
    is_in_parentheses = *before == '(' || (is_in_parentheses && *before != ')');
  return *at == '?' || (*at == '*' && !is_in_parentheses &&
                        !(at - text >= 8 && text_starts_with(at - 8, "operator")));
}

// Demangling every symbol of a large program takes seconds. Mangled names hold each identifier as
// it is, but for those that have an abbreviation.
static char *longest_word(const char *text) {
  static const char abbreviated[] = "std allocator basic_string basic_istream basic_ostream "
                                    "basic_iostream char_traits const volatile thunk virtual non";
  const char *best = "";
  size_t best_size = 0, depth = 0;
  for (const char *at = text; *at && !strstr(text, "operator");) {
    size_t size = 0;
    while (isalnum((unsigned char)at[size]) || at[size] == '_')
      size++;
    if (!depth && size > best_size && !memmem(abbreviated, sizeof abbreviated, at, size)) {
      best = at;
      best_size = size;
    }
    depth += strchr("(<[{", *at) != NULL;
    depth -= depth && strchr(")>]}", *at);
    at += MAX(size, 1U);
  }
  return strndup(best, best_size);
}

int pattern_init(struct pattern *pattern, const char *text, bool is_literal) {
  AUTO_BUFFER struct buffer glob = {0};
  bool has_wildcard = false;
  for (const char *at = text; *at; at++) {
    if (!is_literal && is_wildcard(text, at))
      has_wildcard = true;
    else if (strchr("*?[\\", *at))
      buffer_append_byte(&glob, '\\');
    buffer_append(&glob, at, 1);
  }
  *pattern = (struct pattern){strdup(text), has_wildcard ? strdup(buffer_text(&glob)) : NULL,
                              longest_word(text), strchr(text, '(')};
  return pattern->text && pattern->word && !glob.failed && (pattern->glob || !has_wildcard)
             ? 0
             : -ENOMEM;
}

void pattern_free(struct pattern *pattern) {
  free(pattern->text);
  free(pattern->glob);
  free(pattern->word);
}

static bool name_matches(const struct pattern *pattern, const char *symbol, unsigned demangling,
                         struct buffer *name) {
  buffer_clear(name);
  demangle_symbol(name, symbol, demangling);
  return pattern->glob ? fnmatch(pattern->glob, buffer_text(name), 0) == 0
                       : strcmp(pattern->text, buffer_text(name)) == 0;
}

bool pattern_matches(const struct pattern *pattern, const char *symbol, unsigned demangling,
                     struct buffer *name) {
  return strstr(symbol, pattern->word) &&
         ((pattern->has_parameters && !name_matches(pattern, symbol, demangling, name) &&
           name_matches(pattern, symbol, demangling | DEMANGLE_FULL, name)) ||
          name_matches(pattern, symbol, demangling, name) || strcmp(pattern->text, symbol) == 0);
}
