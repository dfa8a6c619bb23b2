#include "daemon/options.h"

#include "base/log.h"
#include "daemon/config.h"
#include "daemon/listener.h"
#include "daemon/preflight.h"
#include "daemon/relay.h"
#include "daemon/settings.h"
#include "daemon/systemd.h"
#include "sonde/backend.h"
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <string.h>

enum {
  EXIT_USAGE = 2,
  OPTION_FIRST_SETTING = 256,
};

static const char help[] =
    "Usage: sonded --listen ADDRESS [--listen ADDRESS]... [OPTION]...\n"
    "       sonded --config FILE [--check-config] [OPTION]...\n"
    "       sonded --stdio\n"
    "\n"
    "The sonde agent. It stays in the foreground; SIGTERM, SIGINT or SIGHUP shuts it down in "
    "order.\n"
    "\n"
    "  --listen ADDRESS      unix:PATH or tcp:HOST:PORT; sockets from systemd are served too\n"
    "  --stdio               serve one session, with every right, on the standard streams\n"
    "  --relay unix:PATH     only join the standard streams to the agent that listens there\n"
    "  --config FILE         read options and recorders from FILE; the command line wins\n"
    "  --check-config        check the options and the file, and exit. Alone, it checks\n"
    "                        " SYSTEM_CONFIG_PATH "\n"
    "  --token-file FILE     the secret that TCP clients must give\n"
    "  --allow RIGHT,...     add probe, debug or execute to the default status, profile and trace\n"
    "  --group GROUP         also admit this group's members on Unix sockets\n"
    "  --allow-plaintext     allow a TCP address that is not loopback\n"
    "  --backends NAME,...   enable only these of launcher, sampler, interrupter, perftool,\n"
    "                        trace, gator, debug, jit, recorder and probe\n"
    "  --module FILE.so      load a plug-in backend; may be repeated\n"
    "  --cpu-budget PERCENT  the share of one core that the agent may use, such as 1%\n"
    "  --memory-budget SIZE  the memory that the agent may use, such as 64M\n"
    "  --state-dir DIR       keep the recorders' history here, across restarts\n"
    "  --state-size SIZE     the most that the state folder may hold\n"
    "  -v, --verbose         log each request\n"
    "  -h, --help            show this help\n"
    "  --version             show the version\n";

// What the command line says besides the settings.
struct command_line {
  const char *config_path, *relayed_address;
  bool only_checks;
  uint32_t given;     // a bit for each of `settings`
  const char *answer; // to print, instead of running
};

static int setting_give(size_t index, const char *text, struct command_line *command,
                        struct agent_options *options, struct error *error) {
  command->given |= 1U << index;
  int result = settings[index].apply(options, &(struct setting_value){text ?: "yes"}, error);
  return result < 0 ? ERROR(error, result, "--%s: %s", settings[index].name, error->message) : 0;
}

static int command_line_parse(int argc, char **argv, struct command_line *command,
                              struct agent_options *options, struct error *error) {
  struct option known[SETTING_COUNT + 7] = {
      [SETTING_COUNT] = {"stdio", no_argument, NULL, 's'},
      {"relay", required_argument, NULL, 'r'},
      {"config", required_argument, NULL, 'c'},
      {"check-config", no_argument, NULL, 'k'},
      {"help", no_argument, NULL, 'h'},
      {"version", no_argument, NULL, 'V'},
  };
  for (int i = 0; i < SETTING_COUNT; i++)
    known[i] =
        (struct option){settings[i].name, settings[i].is_switch ? no_argument : required_argument,
                        NULL, OPTION_FIRST_SETTING + i};
  int result = 0;
  for (int option; result == 0 && (option = getopt_long(argc, argv, ":vh", known, NULL)) != -1;)
    switch (option) {
    case 's':
      options->stdio = true;
      break;
    case 'c':
      if (command->config_path)
        return ERROR(error, -EINVAL, "--config can be given only once");
      command->config_path = optarg;
      break;
    case 'r':
      command->relayed_address = optarg;
      break;
    case 'k':
      command->only_checks = true;
      break;
    case 'v':
      result = setting_give(SETTING_VERBOSE, NULL, command, options, error);
      break;
    case 'h':
    case 'V':
      command->answer = option == 'h' ? help : "sonded " SONDE_VERSION "\n";
      return 0;
    case ':':
    case '?':
      return ERROR(error, -EINVAL, "'%s' %s", argv[optind - 1],
                   option == ':' ? "needs a value" : "is not an option");
    default:
      result =
          setting_give((size_t)(option - OPTION_FIRST_SETTING), optarg, command, options, error);
    }
  if (result == 0 && optind < argc)
    return ERROR(error, -EINVAL, "unexpected argument '%s'", argv[optind]);
  if (result == 0 && command->relayed_address &&
      (command->given || command->config_path || command->only_checks || options->stdio))
    return ERROR(error, -EINVAL, "--relay goes with no other option");
  return result;
}

static void file_read(const struct command_line *command, struct agent_options *options,
                      struct problems *problems) {
  // So that the service runs as it is installed, before anyone has written a file.
  if (!command->only_checks && strcmp(problems->path, SYSTEM_CONFIG_PATH) == 0 &&
      access(problems->path, F_OK) < 0 && errno == ENOENT)
    log_info("there is no %s, so the defaults apply", problems->path);
  else
    config_read(command->given | (options->stdio ? 1U << SETTING_LISTEN : 0), options, problems);
}

// `may_be_handed_over` excuses the want of what systemd can supply at the start.
static void combination_check(const struct agent_options *options, size_t socket_count,
                              bool may_be_handed_over, struct problems *problems) {
  bool listens = options->address_count || socket_count;
  if (options->stdio ? listens : !listens && !may_be_handed_over && !problems->count)
    problems_add(problems, 0, "give either --listen ADDRESS or --stdio (see sonded --help)");
  struct error error;
  for (size_t i = 0; i < options->address_count; i++)
    if (options->addresses[i].kind == ADDRESS_TCP &&
        listener_check_token(options->addresses[i].text, options, &error) < 0)
      problems_add(problems, options->lines.addresses[i], "%s", error.message);
  if (options->state_bytes && !options->state_folder && !may_be_handed_over)
    problems_add(problems, options->lines.state_bytes, "--state-size needs --state-dir DIR");
  if (options->recorder_count && !options_backend_enabled(options, "recorder"))
    problems_add(problems, options->lines.recorders[0],
                 "this recorder cannot run, as 'recorder' is not among the backends");
}

static void check_report(const char *path, const struct agent_options *options) {
  printf("%s is valid", path ?: "the command line");
  for (size_t i = 0; i < options->recorder_count; i++)
    printf("%s%s", i ? ", " : "; recorders: ", options->recorders[i].id);
  putchar('\n');
  if (!options->address_count && !options->stdio)
    puts("It has no address to listen on, and so needs a socket from systemd, or --listen.");
  if (options->state_bytes && !options->state_folder)
    puts("It has a state-size, and so needs systemd's StateDirectory, or --state-dir.");
}

int options_parse(int argc, char **argv, const struct handover *handover,
                  struct agent_options *options) {
  options->rights = SONDE_RIGHT_STATUS | SONDE_RIGHT_PROFILE | SONDE_RIGHT_TRACE;
  struct command_line command = {0};
  struct error error;
  if (command_line_parse(argc, argv, &command, options, &error) < 0) {
    log_error("%s (see sonded --help)", error.message);
    return EXIT_USAGE;
  }
  if (command.answer) {
    fputs(command.answer, stdout);
    return EXIT_SUCCESS;
  }
  if (command.relayed_address)
    return relay_run(command.relayed_address);
  struct problems problems = {command.config_path};
  if (command.only_checks && !problems.path && !command.given && !options->stdio)
    problems.path = SYSTEM_CONFIG_PATH;
  if (problems.path)
    file_read(&command, options, &problems);
  if (!options->state_folder && handover->state_folder[0])
    options->state_folder = handover->state_folder;
  combination_check(options, handover->socket_count, command.only_checks && problems.path,
                    &problems);
  int failure = problems.count ? EXIT_USAGE : EXIT_FAILURE;
  preflight_check(options, &problems);
  if (command.only_checks || problems.path)
    preflight_predict(options, &problems);
  if (problems_finish(&problems))
    return failure;
  if (!command.only_checks)
    return OPTIONS_RUN;
  check_report(problems.path, options);
  return EXIT_SUCCESS;
}
