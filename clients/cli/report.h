// What `report` and `diff` share: read profiles, then list or write them.
#pragma once

#include "cli/filters.h"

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
  "Filters, for the list and for every output. RE is an extended regular "                         \
  "expression.\n" FILTER_HELP("samples")
