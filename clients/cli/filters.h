// The options with which `report`, `diff` and `waits` choose a part of a profile.
#pragma once

#include "profile/filter.h"
#include "run/arguments.h"

enum {
  OPTION_FOCUS = 0x300, // past every command's own; these three are in the order of `patterns`
  OPTION_IGNORE,
  OPTION_THREAD,
  OPTION_FROM,
  OPTION_TO,
};

#define FILTER_LONG_OPTIONS                                                                        \
  {"focus", required_argument, NULL, OPTION_FOCUS},                                                \
      {"ignore", required_argument, NULL, OPTION_IGNORE},                                          \
      {"thread", required_argument, NULL, OPTION_THREAD},                                          \
      {"from", required_argument, NULL, OPTION_FROM}, {                                            \
    "to", required_argument, NULL, OPTION_TO                                                       \
  }
// For a plural, such as "samples".
#define FILTER_HELP(things)                                                                        \
  "      --focus RE       only " things " with a function or a state that matches\n"               \
  "      --ignore RE      only " things " without one\n"                                           \
  "      --thread RE      only threads whose name, pid or tid matches\n"                           \
  "      --from WHEN, --to WHEN\n"                                                                 \
  "                       2.5 or 10m from the start, -30s from the end, 14:05, or\n"               \
  "                       2026-03-01T14:05:30Z\n"

// Zeroed is ready. The filter points into it.
struct filters {
  struct profile_filter filter;
  struct {
    regex_t compiled;
    bool is_given;
  } patterns[3];
};

void filters_free(struct filters *filters);
// The value of -n, where 0 is all.
int rows_parse(const char *text, size_t *rows, struct error *error);
// As an option_parser.
int filters_parse(struct filters *filters, int option, struct error *error);
