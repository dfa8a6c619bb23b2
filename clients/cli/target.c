#include "cli/target.h"

#include "cli/command.h"
#include <string.h>

int command_check_target(const sonde_Target *target, char **argv) {
  struct error error;
  if (target_check(target, argv + optind, &error) < 0)
    return command_usage_error("%s", error.message);
  // Most likely `-p $(pidof NAME)` with several pids.
  if (argv[optind] && target_is_set(target) && strcmp(argv[optind - 1], "--") != 0)
    return command_usage_error(
        "unexpected argument '%s'; separate ids with commas, and put -- before a command",
        argv[optind]);
  return KEEP_GOING;
}
