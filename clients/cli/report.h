// What `report` and `diff` share: read profiles, then list or write them.
#pragma once

#include <stdbool.h>

enum {
  EXIT_REGRESSION = 3
};

int report_run(int argc, char **argv, bool is_comparison);

#define REPORT_OPTIONS_HELP                                                                        \
  "  -n, --rows N         list N functions (default 20, or all with --json); 0 is all\n"           \
  "      --sort ORDER     self (the default) or total\n"                                           \
  "      --json           print the list as JSON\n"                                                \
  "      --value TYPE     count this sample type, such as alloc_space\n"                           \
  "      --debug-dir DIR  name unnamed frames from the files here; may be repeated\n"              \
  "\n"                                                                                             \
  "Filters, for the list and for every output. RE is an extended regular expression.\n"            \
  "      --focus RE       only samples with a function or a state that matches\n"                  \
  "      --ignore RE      only samples without one\n"                                              \
  "      --thread RE      only threads whose name, pid or tid matches\n"                           \
  "      --from WHEN, --to WHEN\n"                                                                 \
  "                       2.5 or 10m from the start, -30s from the end, 14:05, or\n"               \
  "                       2026-03-01T14:05:30Z\n"
