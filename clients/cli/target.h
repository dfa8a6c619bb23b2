// The end of the command line of a command that takes a TARGET.
#pragma once

#include "run/arguments.h"

// After the options, with `argv + optind` as the command. Returns KEEP_GOING, or EXIT_USAGE after
// saying why.
int command_check_target(const sonde_Target *target, char **argv);
