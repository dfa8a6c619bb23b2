#include "profile/spelling.h"

#include "base/array.h"
#include "base/text.h"
#include "profile/copier.h"
#include "symbols/demangle.h"
#include <errno.h>
#include <string.h>

enum {
  SIDES = 2
};

// The functions that have one short name.
struct family {
  bool has_short[SIDES], has_long[SIDES];
  const char *symbol, *full_name; // the first of each, among those that are spelled short
  bool has_several_symbols, has_several_names;
  bool cannot_grow;
};

struct spelling {
  bool is_sum, has_failed;
  struct interner stems, texts, long_names;
  struct family *families;
  size_t capacity;
  struct buffer scratch;
  const struct profile_function **functions[SIDES]; // those that frames use, up to a NULL
  struct profile_line *lines;
  size_t line_capacity;
};

static void spelling_free(struct spelling *spelling) {
  interner_free(&spelling->stems);
  interner_free(&spelling->texts);
  interner_free(&spelling->long_names);
  free(spelling->families);
  buffer_free(&spelling->scratch);
  for (size_t side = 0; side < SIDES; side++)
    free((void *)spelling->functions[side]);
  free(spelling->lines);
}

static const struct profile_function **used_functions(const struct profile *profile) {
  struct profile_sizes sizes = profile_sizes(profile);
  const struct profile_function **used =
      (const struct profile_function **)calloc(sizes.functions + (size_t)1, sizeof(void *));
  if (!used)
    return NULL;
  for (uint32_t i = 0; i < sizes.locations; i++) {
    struct profile_location location = profile_location(profile, i);
    for (size_t j = 0; j < location.line_count; j++)
      used[location.lines[j].function] = profile_function(profile, location.lines[j].function);
  }
  size_t count = 0;
  for (size_t i = 0; i < sizes.functions; i++)
    if (used[i])
      used[count++] = used[i];
  used[count] = NULL;
  return used;
}

static struct family *family_of(struct spelling *spelling, const struct profile_function *function,
                                bool *is_long) {
  size_t length = demangle_short_length(function->name, function->system_name);
  uint32_t id = 0;
  int added = ARRAY_RESERVE(spelling->families, spelling->capacity, spelling->stems.count + 1)
                  ?: interner_add(&spelling->stems, function->name, length, &id);
  spelling->has_failed |= added < 0;
  if (added > 0)
    spelling->families[id] = (struct family){0};
  *is_long = function->name[length];
  return added < 0 ? NULL : &spelling->families[id];
}

// NULL unless the function's symbol gives a longer form of its name.
static const char *full_name(struct spelling *spelling, const struct profile_function *function) {
  buffer_clear(&spelling->scratch);
  demangle_symbol(&spelling->scratch, function->system_name, DEMANGLE_ADA | DEMANGLE_FULL);
  const char *full = buffer_text(&spelling->scratch);
  size_t length = strlen(function->name);
  if (!text_starts_with(full, function->name) || !full[length] ||
      demangle_short_length(full, function->system_name) != length)
    return NULL;
  full = interner_text(&spelling->texts, full);
  spelling->has_failed |= !full;
  return full;
}

static void note(struct spelling *spelling, size_t side, const struct profile_function *function) {
  bool is_long;
  struct family *family = family_of(spelling, function, &is_long);
  if (!family)
    return;
  (is_long ? family->has_long : family->has_short)[side] = true;
  if (is_long)
    spelling->has_failed |= !interner_text(&spelling->long_names, function->name);
  else if (!family->symbol)
    family->symbol = function->system_name;
  else
    family->has_several_symbols |= strcmp(family->symbol, function->system_name) != 0;
}

// Whether this side has only the short name, and the other has long ones.
static bool is_at_odds(const struct family *family, size_t side) {
  return family->has_short[side] && !family->has_long[side] && family->has_long[!side];
}

static bool may_hide_overloads(const struct spelling *spelling, const struct family *family) {
  return spelling->is_sum && family->has_several_symbols && family->has_short[0] &&
         family->has_short[1] && !family->has_long[0] && !family->has_long[1];
}

static void try_growing(struct spelling *spelling, size_t side,
                        const struct profile_function *function) {
  bool is_long;
  struct family *family = family_of(spelling, function, &is_long);
  if (!family || !(is_at_odds(family, side) || may_hide_overloads(spelling, family)))
    return;
  const char *full = full_name(spelling, function);
  // A compiler's number changes from one build to the next.
  family->cannot_grow |=
      !full || !((spelling->is_sum && full[strlen(function->name)] == '(') ||
                 interner_find(&spelling->long_names, full, strlen(full), &(uint32_t){0}));
  family->has_several_names |= family->full_name && family->full_name != full;
  family->full_name = family->full_name ?: full;
}

static const char *agreed_name(struct spelling *spelling, const struct profile_function *function) {
  bool is_long;
  const struct family *family = family_of(spelling, function, &is_long);
  if (!family)
    return function->name;
  bool must_agree = is_at_odds(family, 0) || is_at_odds(family, 1);
  if (family->cannot_grow)
    return must_agree && is_long
               ? interner_key(&spelling->stems, (uint32_t)(family - spelling->families))
               : function->name;
  bool grows = !is_long && (must_agree || family->has_several_names);
  return (grows ? full_name(spelling, function) : NULL) ?: function->name;
}

static uint32_t add_location(void *context, struct profile *to,
                             const struct profile_location *location) {
  struct spelling *spelling = context;
  if (ARRAY_RESERVE(spelling->lines, spelling->line_capacity, location->line_count) < 0)
    profile_fail(to);
  if (profile_failed(to))
    return 0;
  for (size_t i = 0; i < location->line_count; i++) {
    struct profile_function function = *profile_function(to, location->lines[i].function);
    function.name = agreed_name(spelling, &function);
    spelling->lines[i] =
        (struct profile_line){profile_add_function(to, &function), location->lines[i].line};
  }
  struct profile_location renamed = *location;
  renamed.lines = spelling->lines;
  return profile_add_location(to, &renamed);
}

static bool has_change(struct spelling *spelling, size_t side) {
  for (const struct profile_function **at = spelling->functions[side]; *at; at++)
    if (agreed_name(spelling, *at) != (*at)->name)
      return true;
  return false;
}

int profiles_spell_alike(struct profile **a, struct profile **b, bool is_sum, struct error *error) {
  struct profile **profiles[SIDES] = {a, b};
  CLEANUP(spelling_free)
  struct spelling spelling = {is_sum, .functions = {used_functions(*a), used_functions(*b)}};
  if (!spelling.functions[0] || !spelling.functions[1])
    return ERROR(error, -ENOMEM, "out of memory");
  for (size_t side = 0; side < SIDES; side++)
    for (const struct profile_function **at = spelling.functions[side]; *at; at++)
      note(&spelling, side, *at);
  for (size_t side = 0; side < SIDES; side++)
    for (const struct profile_function **at = spelling.functions[side]; *at; at++)
      try_growing(&spelling, side, *at);
  for (size_t side = 0; side < SIDES; side++) {
    if (!has_change(&spelling, side))
      continue;
    struct profile *renamed = profile_copy_through(*profiles[side], add_location, &spelling);
    if (!renamed)
      return ERROR(error, -ENOMEM, "out of memory");
    profile_free(*profiles[side]);
    *profiles[side] = renamed;
  }
  return spelling.has_failed || spelling.scratch.failed ? ERROR(error, -ENOMEM, "out of memory")
                                                        : 0;
}
