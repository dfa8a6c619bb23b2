#include "bridges/gdb/bridge.h"
#include "cli/command.h"
#include "debug/choice.h"
#include <fcntl.h>

// The standard streams are gdb's, so nothing else may touch them, least of all a launched program.
static bool streams_take(int *input_fd, int *output_fd) {
  AUTO_CLOSE int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  *input_fd = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  *output_fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  return *input_fd >= 0 && *output_fd >= 0 && dup2(nothing, STDIN_FILENO) >= 0 &&
         dup2(STDERR_FILENO, STDOUT_FILENO) >= 0;
}

static int serve(struct client *client, sonde_Target *target, char *const *command, int input_fd,
                 int output_fd) {
  CLEANUP(debugger_free)
  struct debugger debugger = {
      client, {.stop_at_exec = true, .stop_signals = UINT64_MAX}, {.source_lines = true}};
  if (debugger_start(&debugger, target, command) < 0 ||
      gdb_serve(&debugger, input_fd, output_fd) < 0)
    return command_fail("%s", debugger.error.message);
  return EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {TARGET_LONG_OPTIONS, {"help", no_argument, NULL, 'h'}, {0}};
  sonde_Target target = {0};
  struct error error;
  for (int option;
       (option = getopt_long(argc, argv, "+:h" TARGET_SHORT_OPTIONS, known, NULL)) != -1;) {
    int result = target_option_parse(option, optarg, &target, &error);
    if (result)
      return command_option_not_taken(result, &error, option, argv);
  }
  if (choice_check(&target, argv + optind, &error) < 0)
    return command_usage_error("%s", error.message);
  if (isatty(STDIN_FILENO))
    return command_usage_error("this is for gdb to start: target remote | sonde gdb TARGET");
  AUTO_CLOSE int input_fd = -1;
  AUTO_CLOSE int output_fd = -1;
  if (!streams_take(&input_fd, &output_fd))
    return command_fail("cannot take the standard streams: %m");
  struct client *client;
  if (client_connect(global->address, global->token_file, &client, &error) < 0)
    return command_fail("%s", error.message);
  int status = serve(client, &target, argv + optind, input_fd, output_fd);
  client_close(client);
  return status;
}

const struct command gdb_command = {
    .name = "gdb",
    .summary = "speak GDB's remote protocol on standard streams",
    .help = "Usage, inside gdb: target remote | sonde [-H ADDRESS] gdb TARGET\n"
            "\n"
            "Lets a stock gdb debug a process through an agent. A launched program has no input,\n"
            "and its output goes to standard error, which gdb shows.\n"
            "\n" CHOICE_HELP
            "  -- COMMAND...        a program to launch, suspended before its first instruction\n",
    .run = run,
};
