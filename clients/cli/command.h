// What every command of `sonde` has in common. One file defines each command.
#pragma once

#include "base/error.h"
#include <getopt.h>

enum {
  EXIT_USAGE = 2,
  KEEP_GOING = -1, // in place of an exit status
};

// The options before the command's name, or their environment variables.
struct global_options {
  const char *address; // NULL for a private agent
  const char *token_file;
};

struct command {
  const char *name;
  const char *summary; // one line for `sonde --help`
  const char *help;    // the whole of `sonde NAME --help`
  // `argv[0]` is the command's name, and getopt is ready for a fresh scan. Returns the exit status.
  int (*run)(const struct global_options *global, int argc, char **argv);
  const char *program; // instead of `help` and `run`: the sibling that takes the whole command line
  const char *not_deployable; // why it cannot work with --deploy, or NULL
};

// The whole of a program that has these commands. Returns the exit status.
int command_main(const struct command *const *known, size_t count, int argc, char **argv);

#define RECORDER_NOT_DEPLOYABLE                                                                    \
  "a deployed agent ends with this command, and a recorder needs one that lasts; install the "     \
  "service on that host, and drop --deploy"

// Reports wrong usage of the running command, and points to its help. Returns EXIT_USAGE.
int command_usage_error(const char *format, ...) PRINTF_LIKE(1);

// The default case of a getopt_long loop whose short options start with ":h" or "+:h" and whose
// long options map "help" to 'h'. Prints the help or the error. Returns the exit status.
int command_other_option(int option, char **argv);

// Takes one option, with its value in `optarg`. Returns 0, OPTION_NOT_TAKEN or a negative errno.
typedef int option_parser(void *context, int option, struct error *error);
// For a parser's result other than 0. Returns the exit status, after the help or an error.
int command_option_not_taken(int result, const struct error *error, int option, char **argv);
// Runs a whole getopt_long loop. Returns KEEP_GOING, or the exit status after the help or a
// error.
int command_parse_options(int argc, char **argv, const char *letters, const struct option *known,
                          option_parser *parse, void *context);

// Runs the action that `argv[1]` names, as in `recorder start`. Actions have only `name` and `run`.
int command_run_action(const struct command *actions, size_t count,
                       const struct global_options *global, int argc, char **argv);

// Reports a failure. Returns EXIT_FAILURE.
int command_fail(const char *format, ...) PRINTF_LIKE(1);
