// A function's name as a user writes it: as it is shown, with or without parameters, as the file
// has it, or with the wildcards * and ?.
#pragma once

#include "base/buffer.h"

struct pattern {
  char *text;
  char *glob; // for fnmatch; NULL if it has no wildcard
  char *word; // that every symbol which can match holds, or ""
  bool has_parameters;
};

// Returns 0 or -ENOMEM. With `is_literal`, nothing is a wildcard.
int pattern_init(struct pattern *pattern, const char *text, bool is_literal);
void pattern_free(struct pattern *pattern);
// If it matches, leaves the name to show in `name`. `demangling` is as for demangle_symbol.
bool pattern_matches(const struct pattern *pattern, const char *symbol, unsigned demangling,
                     struct buffer *name);
