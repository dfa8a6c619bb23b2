#include "base/clock.h"
#include "base/quantity.h"
#include "bridges/http/checkpoint.h"
#include "bridges/http/pusher.h"
#include "cli/command.h"
#include "recorder/recorders.h"
#include "run/arguments.h"
#include <errno.h>
#include <getopt.h>

// Limit: a window's length. Past it: refused.
#define LIMIT_PUSH_INTERVAL_S 3600U

enum {
  OPTION_ID = OPTION_FIRST_OWN,
  OPTION_SERVICE,
  OPTION_LABEL,
  OPTION_TENANT,
  OPTION_BEARER_FILE,
  OPTION_USER,
  OPTION_PASSWORD_FILE,
  OPTION_CA_FILE,
  OPTION_INTERVAL,
  OPTION_CATCH_UP,
  OPTION_STATE_DIR,
  OPTION_ONCE,
  OPTION_INLINE,

  DEFAULT_INTERVAL_S = 15,
  DEFAULT_CATCH_UP_S = 55 * 60, // Pyroscope refuses what is over an hour old
};

static int seconds_parse(const char *option, uint64_t max_s, uint64_t *seconds,
                         struct error *error) {
  uint64_t duration_ns;
  if (duration_parse(optarg, &duration_ns, error) < 0)
    return -EINVAL;
  *seconds = duration_ns / NS_PER_S;
  if (duration_ns % NS_PER_S || *seconds > max_s)
    return ERROR(error, -EINVAL, "%s takes whole seconds, from 1 to %ju", option, (uintmax_t)max_s);
  return 0;
}

static int text_parse(const char *option, const char **text, struct error *error) {
  *text = optarg;
  return optarg[0] ? 0 : ERROR(error, -EINVAL, "%s is empty", option);
}

static int parse_option(struct pusher_options *push, struct ingest_options *ingest, int option,
                        struct error *error) {
  switch (option) {
  case OPTION_ID:
    return text_parse("--id", &push->recorder_id, error);
  case OPTION_SERVICE:
    return text_parse("--service", &ingest->series.service, error);
  case OPTION_TENANT:
    return text_parse("--tenant", &ingest->tenant, error);
  case OPTION_BEARER_FILE:
    return text_parse("--bearer-file", &ingest->bearer_file, error);
  case OPTION_USER:
    return text_parse("--user", &ingest->user, error);
  case OPTION_PASSWORD_FILE:
    return text_parse("--password-file", &ingest->password_file, error);
  case OPTION_CA_FILE:
    return text_parse("--ca-file", &ingest->ca_file, error);
  case OPTION_STATE_DIR:
    return text_parse("--state-dir", &push->state_folder, error);
  case OPTION_LABEL:
    if (ingest->series.label_count == LIMIT_PUSH_LABELS)
      return ERROR(error, -EINVAL, "at most %u labels can be given", LIMIT_PUSH_LABELS);
    ingest->series.labels[ingest->series.label_count++] = optarg;
    return 0;
  case OPTION_INTERVAL:
    return seconds_parse("--interval", LIMIT_PUSH_INTERVAL_S, &push->interval_s, error);
  case OPTION_CATCH_UP:
    return seconds_parse("--catch-up", UINT32_MAX, &push->catch_up_s, error);
  case OPTION_ONCE:
    push->is_once = true;
    return 0;
  case OPTION_INLINE:
    push->symbols.source_lines = true;
    return 0;
  default:
    return symbol_option_parse(option, optarg, &push->symbols, error);
  }
}

static void ingest_close_indirect(struct ingest **ingest) {
  ingest_close(*ingest);
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {
      {"id", required_argument, NULL, OPTION_ID},
      {"service", required_argument, NULL, OPTION_SERVICE},
      {"label", required_argument, NULL, OPTION_LABEL},
      {"tenant", required_argument, NULL, OPTION_TENANT},
      {"bearer-file", required_argument, NULL, OPTION_BEARER_FILE},
      {"user", required_argument, NULL, OPTION_USER},
      {"password-file", required_argument, NULL, OPTION_PASSWORD_FILE},
      {"ca-file", required_argument, NULL, OPTION_CA_FILE},
      {"interval", required_argument, NULL, OPTION_INTERVAL},
      {"catch-up", required_argument, NULL, OPTION_CATCH_UP},
      {"state-dir", required_argument, NULL, OPTION_STATE_DIR},
      {"once", no_argument, NULL, OPTION_ONCE},
      {"inline", no_argument, NULL, OPTION_INLINE},
      SYMBOL_LONG_OPTIONS,
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  AUTO_FREE char *default_folder = checkpoint_default_folder();
  struct pusher_options push = {recorder_address(global->address),
                                global->token_file,
                                .recorder_id = "",
                                .state_folder = default_folder,
                                .interval_s = DEFAULT_INTERVAL_S,
                                .catch_up_s = DEFAULT_CATCH_UP_S};
  struct ingest_options destination = {.series.service = "sonde"};
  struct error error;
  for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
    int result = parse_option(&push, &destination, option, &error);
    if (result)
      return command_option_not_taken(result, &error, option, argv);
  }
  if (optind != argc - 1)
    return command_usage_error("give one URL, such as http://localhost:4040");
  if (!push.state_folder)
    return command_usage_error(
        "there is no $HOME in which to keep track of what is sent; give --state-dir");
  destination.url = argv[optind];
  push.tenant = destination.tenant;
  CLEANUP(ingest_close_indirect) struct ingest *ingest = NULL;
  int result = ingest_open(&destination, &ingest, &error);
  if (result < 0)
    return result == -EINVAL ? command_usage_error("%s", error.message)
                             : command_fail("%s", error.message);
  return pusher_run(&push, ingest) ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command push_command = {
    .name = "push",
    .not_deployable = RECORDER_NOT_DEPLOYABLE,
    .summary = "send a recorder's history to Pyroscope",
    .help =
        "Usage: sonde [-H ADDRESS] push [OPTIONS] URL\n"
        "\n"
        "Sends a recorder's history to the Pyroscope server at URL, window by window, until\n"
        "SIGTERM or Ctrl-C. It goes on where the last push stopped. With no -H, the agent is\n"
        "the system service.\n"
        "\n"
        "      --id ID               the recorder (default: the only one, or \"default\")\n"
        "      --service NAME        the service_name in Pyroscope (default: sonde)\n"
        "      --label NAME=VALUE    besides host and recorder; may be repeated\n"
        "      --tenant ID           sent as X-Scope-OrgID\n"
        "      --bearer-file FILE    a bearer token (or $SONDE_PUSH_BEARER)\n"
        "      --user NAME           basic authentication, with\n"
        "      --password-file FILE  this password (or $SONDE_PUSH_PASSWORD)\n"
        "      --ca-file FILE        trust these PEM certificates, and not the system's\n"
        "      --interval TIME       a window's length (default: 15s)\n"
        "      --catch-up TIME       drop windows that are older than this (default: 55m)\n"
        "      --state-dir DIR       where progress is kept (default: ~/.local/state/sonde)\n"
        "      --once                send what has been recorded so far, and exit\n"
        "      --inline              add source lines and inlined frames, at a cost in CPU\n"
        "      --no-inline           do not (the default)\n"
        "      --debug-dir DIR       also look for separate debug files here; may be repeated\n",
    .run = run,
};
