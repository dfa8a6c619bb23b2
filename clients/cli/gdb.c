#include "bridges/gdb/bridge.h"
#include "cli/command.h"
#include "debug/choice.h"
#include "proto/address.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum {
  OPTION_LISTEN = OPTION_FIRST_OWN
};

static const char *socket_path;

static void socket_remove_and_die(int number) {
  unlink(socket_path);
  signal(number, SIG_DFL);
  raise(number);
}

// Whoever connects controls the process, so only our own user may, and only once.
static int debugger_accept(const struct address *address, struct error *error) {
  static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
  socket_path = address->unix_socket.sun_path;
  AUTO_CLOSE int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  mode_t mask = umask(0177);
  int result =
      bind(listener, (const struct sockaddr *)&address->unix_socket, sizeof address->unix_socket);
  umask(mask);
  if (result < 0)
    return ERROR(error, -errno, "cannot listen on %s: %m", address->text);
  for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
    signal(signals[i], socket_remove_and_die);
  if ((result = listen(listener, 1)) == 0) {
    fprintf(stderr, "waiting for a debugger on %s\n", socket_path);
    result = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
  }
  if (result < 0)
    result = ERROR(error, -errno, "cannot listen on %s: %m", address->text);
  unlink(socket_path);
  for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
    signal(signals[i], SIG_DFL);
  return result;
}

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
      client,
      {.stop_at_exec = true, .stop_signals = UINT64_MAX, .without_stacks = true},
      {.source_lines = true}};
  if (debugger_start(&debugger, target, command) < 0 ||
      gdb_serve(&debugger, input_fd, output_fd) < 0)
    return command_fail("%s", debugger.error.message);
  return EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {TARGET_LONG_OPTIONS,
                                        {"listen", required_argument, NULL, OPTION_LISTEN},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};
  sonde_Target target = {0};
  struct address address = {.text = NULL};
  struct error error;
  for (int option;
       (option = getopt_long(argc, argv, "+:h" TARGET_SHORT_OPTIONS, known, NULL)) != -1;) {
    int result = option == OPTION_LISTEN ? address_parse(optarg, &address, &error)
                                         : target_option_parse(option, optarg, &target, &error);
    if (result)
      return command_option_not_taken(result, &error, option, argv);
  }
  if (choice_check(&target, argv + optind, &error) < 0)
    return command_usage_error("%s", error.message);
  if (address.text && (address.kind != ADDRESS_UNIX || !address.unix_socket.sun_path[0]))
    return command_usage_error("--listen takes unix:PATH, which other users cannot reach");
  if (!address.text && isatty(STDIN_FILENO))
    return command_usage_error("this is for gdb to start: target remote | sonde gdb TARGET; for "
                               "lldb, add --listen unix:PATH");
  AUTO_CLOSE int input_fd = -1;
  AUTO_CLOSE int output_fd = -1;
  if (!address.text && !streams_take(&input_fd, &output_fd))
    return command_fail("cannot take the standard streams: %m");
  AUTO_CLIENT struct client *client = NULL;
  if (client_connect(global->address, global->token_file, &client, &error) < 0 ||
      (address.text && (input_fd = debugger_accept(&address, &error)) < 0))
    return command_fail("%s", error.message);
  return serve(client, &target, argv + optind, input_fd, address.text ? input_fd : output_fd);
}

const struct command gdb_command = {
    .name = "gdb",
    .summary = "speak GDB's remote protocol to gdb or lldb",
    .help = "Usage, inside gdb: target remote | sonde [-H ADDRESS] gdb TARGET\n"
            "   or: sonde [-H ADDRESS] gdb --listen unix:PATH TARGET\n"
            "\n"
            "Lets a stock gdb debug a process through an agent. A launched program has no input,\n"
            "and its output goes to standard error, which gdb shows.\n"
            "\n"
            "      --listen unix:PATH  wait there for one debugger; in lldb, use\n"
            "                       process connect -p gdb-remote unix-connect://PATH\n"
            "\n" CHOICE_HELP
            "  -- COMMAND...        a program to launch, suspended before its first instruction\n",
    .run = run,
};
