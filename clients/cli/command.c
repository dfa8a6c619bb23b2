// The options before the command, and the choice of the command.
#include "cli/command.h"

#include "base/buffer.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/sibling.h"
#include "base/text.h"
#include "proto/address.h"
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const struct command *const *commands;
static size_t command_count;
static const struct command *running;

static void print_help(FILE *out) {
  fputs("Usage: sonde [-H ADDRESS] [--deploy] [--token-file FILE] COMMAND ...\n\nCommands:\n", out);
  for (size_t i = 0; i < command_count; i++)
    fprintf(out, "  %-9s %s\n", commands[i]->name, commands[i]->summary);
  fputs(
      "\n"
      "Options:\n"
      "  -H, --host ADDRESS     the agent (or $SONDE_HOST); with none, a private one is started\n"
      "                           ssh:[USER@]HOST   runs `sonded --stdio` there\n"
      "                           exec:COMMAND      a command that runs `sonded --stdio`\n"
      "                           unix:PATH, tcp:HOST:PORT\n"
      "      --deploy           if the host has no sonded, copy one there for this run; the\n"
      "                         COMMAND of exec: must then be a shell, as in 'ssh HOST sudo sh'\n"
      "      --token-file FILE  the secret for a TCP agent (or $SONDE_TOKEN_FILE)\n"
      "  -h, --help             show this help; `sonde COMMAND --help` shows a command's\n"
      "      --version          show the version\n"
      "\n"
      "For a flame graph in sonde.html, run `sonde record -- COMMAND` or `sonde record -p PID`.\n",
      out);
}

__attribute__((format(printf, 1, 0))) static void print_error(const char *format, va_list arguments,
                                                              bool point_to_help) {
  char message[1024];
  vsnprintf(message, sizeof message, format, arguments);
  if (point_to_help)
    log_error("%s (see sonde %s%s--help)", message, running ? running->name : "",
              running ? " " : "");
  else
    log_error("%s", message);
}

int command_usage_error(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_error(format, arguments, true);
  va_end(arguments);
  return EXIT_USAGE;
}

int command_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_error(format, arguments, false);
  va_end(arguments);
  return EXIT_FAILURE;
}

int command_other_option(int option, char **argv) {
  if (option == 'h' && running)
    fputs(running->help, stdout);
  else if (option == 'h')
    print_help(stdout);
  if (option == 'h')
    return EXIT_SUCCESS;
  const char *word = argv[optind - 1];
  char letter[] = {'-', (char)optopt, 0};
  if (optopt && !text_starts_with(word, "--"))
    word = letter;
  if (running && (strcmp(word, "-H") == 0 || text_starts_with(word, "--host") ||
                  text_starts_with(word, "--token-file") || strcmp(word, "--deploy") == 0))
    return command_usage_error("%s goes before the command's name", word);
  return command_usage_error(option == ':' ? "%s needs a value" : "%s is not an option", word);
}

int command_option_not_taken(int result, const struct error *error, int option, char **argv) {
  return result < 0 ? command_usage_error("%s", error->message)
                    : command_other_option(option, argv);
}

int command_parse_options(int argc, char **argv, const char *letters, const struct option *known,
                          option_parser *parse, void *context) {
  for (int option; (option = getopt_long(argc, argv, letters, known, NULL)) != -1;) {
    struct error error;
    int result = parse(context, option, &error);
    if (result)
      return command_option_not_taken(result, &error, option, argv);
  }
  return KEEP_GOING;
}

int command_run_action(const struct command *actions, size_t count,
                       const struct global_options *global, int argc, char **argv) {
  const char *word = argc > 1 ? argv[1] : "";
  if (strcmp(word, "-h") == 0 || strcmp(word, "--help") == 0)
    return command_other_option('h', argv);
  AUTO_BUFFER struct buffer names = {0};
  for (size_t i = 0; i < count; i++) {
    if (strcmp(word, actions[i].name) == 0)
      return actions[i].run(global, argc - 1, argv + 1);
    buffer_printf(&names, "%s%s", i == 0 ? "" : i + 1 < count ? ", " : " or ", actions[i].name);
  }
  return word[0] && word[0] != '-'
             ? command_usage_error("'%s' is not %s", word, buffer_text(&names))
             : command_usage_error("say what to do: %s", buffer_text(&names));
}

static const char *setting(const char *name) {
  const char *value = getenv(name);
  return value && value[0] ? value : NULL;
}

static int run(int argc, char **argv) {
  static const struct option known[] = {
      {"host", required_argument, NULL, 'H'},       {"deploy", no_argument, NULL, 'D'},
      {"token-file", required_argument, NULL, 'T'}, {"help", no_argument, NULL, 'h'},
      {"version", no_argument, NULL, 'V'},          {0},
  };
  struct global_options global = {setting("SONDE_HOST"), setting("SONDE_TOKEN_FILE")};
  bool deploys = false;
  for (int option; (option = getopt_long(argc, argv, "+:hH:", known, NULL)) != -1;) {
    if (option == 'H')
      global.address = optarg;
    else if (option == 'D')
      deploys = true;
    else if (option == 'T')
      global.token_file = optarg;
    else if (option == 'V')
      return puts("sonde " SONDE_VERSION) < 0;
    else
      return command_other_option(option, argv);
  }
  if (optind == argc) {
    print_help(stderr);
    return EXIT_USAGE;
  }
  if (deploys && !global.address)
    return command_usage_error("--deploy needs a host, as in -H ssh:HOST");
  AUTO_BUFFER struct buffer deploying = {0};
  if (deploys && strncasecmp(global.address, DEPLOY_PREFIX, strlen(DEPLOY_PREFIX)) != 0) {
    buffer_printf(&deploying, DEPLOY_PREFIX "%s", global.address);
    global.address = buffer_text(&deploying);
  }
  struct address address = {0};
  struct error error;
  if (global.address && address_parse(global.address, &address, &error) < 0)
    return command_usage_error("%s", error.message);

  char **whole_line = argv;
  argc -= optind;
  argv += optind;
  optind = 0;
  bool wants_help = strcmp(argv[0], "help") == 0;
  for (size_t i = 0; i < command_count; i++)
    if (strcmp(commands[i]->name, argv[wants_help && argc > 1]) == 0)
      running = commands[i];
  if (running && running->program) {
    char path[PATH_MAX];
    execvp(sibling_or_name(running->program, path), whole_line);
    return command_fail("cannot run %s: %m; it belongs next to sonde, or in PATH",
                        running->program);
  }
  if (wants_help)
    return command_other_option('h', argv);
  if (running && running->not_deployable && address.deploys)
    return command_usage_error("%s", running->not_deployable);
  return running ? running->run(&global, argc, argv)
                 : command_usage_error("'%s' is not a command", argv[0]);
}

int command_main(const struct command *const *known, size_t count, int argc, char **argv) {
  hash_secret_choose();
  commands = known;
  command_count = count;
  // A closed standard stream would be handed out as a socket or an output file.
  for (int fd = 0; fd <= STDERR_FILENO; fd++)
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
      return EXIT_FAILURE;
  int status = run(argc, argv);
  if ((fflush(stdout) != 0 || ferror(stdout)) && status == EXIT_SUCCESS)
    return command_fail("cannot write to standard output: %m");
  return status;
}
