// The arguments that capture commands share: TARGET, names, times and rates.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/quantity.h"
#include "proto/target.pb.h"
#include "symbols/module_names.h"
#include <getopt.h>

enum {
  OPTION_NOT_TAKEN = 1, // from a parser of some options, for any other

  OPTION_NAME = 0x100,
  OPTION_UNIT,
  OPTION_NO_INLINE,
  OPTION_DEBUG_DIR,
  OPTION_FIRST_OWN, // and up, for a command's own long options
};

#define TARGET_SHORT_OPTIONS "p:t:G:aC:i"
#define TARGET_LONG_OPTIONS                                                                        \
  {"pid", required_argument, NULL, 'p'}, {"tid", required_argument, NULL, 't'},                    \
      {"name", required_argument, NULL, OPTION_NAME}, {"cgroup", required_argument, NULL, 'G'},    \
      {"unit", required_argument, NULL, OPTION_UNIT}, {"all-cpus", no_argument, NULL, 'a'},        \
      {"cpu", required_argument, NULL, 'C'}, {                                                     \
    "no-inherit", no_argument, NULL, 'i'                                                           \
  }
#define TARGET_HELP                                                                                \
  "TARGET is one of these. Threads and children that start later are followed.\n"                  \
  "  -p, --pid PID,...    running processes\n"                                                     \
  "  -t, --tid TID,...    single threads\n"                                                        \
  "      --name COMM      every process that has this name now\n"                                  \
  "  -G, --cgroup PATH    a cgroup and those below it\n"                                           \
  "      --unit NAME      a systemd unit, such as nginx or user-1000.slice\n"                      \
  "  -a, --all-cpus       the whole machine\n"                                                     \
  "  -- COMMAND...        a command to run; after another TARGET, it only sets the duration\n"     \
  "  -C, --cpu CPUS       only on these CPUs, such as 0,2-3\n"                                     \
  "  -i, --no-inherit     do not follow new threads and children\n"

#define DEBUG_DIR_OPTION                                                                           \
  { "debug-dir", required_argument, NULL, OPTION_DEBUG_DIR }
#define DEBUG_DIR_HELP                                                                             \
  "      --debug-dir DIR  also look for separate debug files here; may be repeated\n"
#define SYMBOL_LONG_OPTIONS {"no-inline", no_argument, NULL, OPTION_NO_INLINE}, DEBUG_DIR_OPTION
#define SYMBOL_HELP "      --no-inline      skip source lines and inlined frames\n" DEBUG_DIR_HELP

// Each returns 0, OPTION_NOT_TAKEN if `option` is none of the above, or -EINVAL.
int target_option_parse(int option, const char *value, sonde_Target *target, struct error *error);
int symbol_option_parse(int option, const char *value, struct symbol_options *symbols,
                        struct error *error);
// The value of --sort.
int sort_order_parse(const char *text, bool *is_by_total, struct error *error);
// The value of -c.
int period_parse(const char *text, uint64_t *period, struct error *error);
// After the options. `command` is what follows them, and may be empty.
int target_check(const sonde_Target *target, char *const *command, struct error *error);
// Whether a TARGET other than a command was given.
bool target_is_set(const sonde_Target *target);
// In words, for a title.
void target_describe(const sonde_Target *target, char *const *command, struct buffer *out);
