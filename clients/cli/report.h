// What `report` and `diff` share: read one profile or two, then list or write them.
#pragma once

int report_run(int argc, char **argv, int input_count);

#define REPORT_OPTIONS_HELP                                                                        \
  "  -n, --rows N       list N functions (default 20, or all with --json); 0 is all\n"             \
  "      --json         print the list as JSON\n"                                                  \
  "      --value TYPE   count this sample type of a pprof file, such as alloc_space\n"
