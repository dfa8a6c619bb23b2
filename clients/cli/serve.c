#include "base/log.h"
#include "base/text.h"
#include "bridges/http/parameters.h"
#include "bridges/http/server.h"
#include "cli/command.h"
#include "proto/address.h"
#include "run/arguments.h"
#include <errno.h>
#include <pwd.h>

// Limit: `--max-profiles`. Past it: refused.
#define LIMIT_HTTP_PROFILES 64U

enum {
  OPTION_LISTEN = OPTION_FIRST_OWN,
  OPTION_BEARER_FILE,
  OPTION_ALLOW_USER,
  OPTION_TLS_CERT,
  OPTION_TLS_KEY,
  OPTION_MAX_PROFILES,

  DEFAULT_HZ = 99,
  DEFAULT_MAX_PROFILES = 8,
};

struct serve {
  struct server_options server;
  const char *listen, *bearer_file;
};

static int allow_user(struct guard *guard, const char *name, struct error *error) {
  const struct passwd *entry = getpwnam(name);
  uint64_t user = entry ? entry->pw_uid : 0;
  if (!entry && text_to_u64(name, UINT32_MAX, &user) < 0)
    return ERROR(error, -EINVAL, "--allow-user: there is no user '%s'", name);
  if (guard->user_count == LIMIT_HTTP_USERS)
    return ERROR(error, -EINVAL, "at most %u users can be allowed; for more, use --bearer-file",
                 LIMIT_HTTP_USERS);
  guard->users[guard->user_count++] = (uid_t)user;
  return 0;
}

// Their browser does not run as root.
static void allow_caller_of_sudo(struct guard *guard) {
  const char *caller = getenv("SUDO_UID");
  uint64_t user;
  if (geteuid() == 0 && caller && text_to_u64(caller, UINT32_MAX, &user) == 0)
    guard->users[guard->user_count++] = (uid_t)user;
}

static int parse_option(void *context, int option, struct error *error) {
  struct serve *serve = context;
  struct server_options *server = &serve->server;
  switch (option) {
  case OPTION_LISTEN:
    if (serve->listen)
      return ERROR(error, -EINVAL, "give --listen once");
    serve->listen = optarg;
    return 0;
  case OPTION_BEARER_FILE:
    serve->bearer_file = optarg;
    return 0;
  case OPTION_ALLOW_USER:
    return allow_user(&server->guard, optarg, error);
  case OPTION_TLS_CERT:
    server->certificate_file = optarg;
    return 0;
  case OPTION_TLS_KEY:
    server->key_file = optarg;
    return 0;
  case OPTION_MAX_PROFILES:
    if (text_to_u64(optarg, LIMIT_HTTP_PROFILES, &server->max_profiles) < 0 ||
        !server->max_profiles)
      return ERROR(error, -EINVAL, "--max-profiles takes a number from 1 to %u",
                   LIMIT_HTTP_PROFILES);
    return 0;
  case OPTION_NO_INLINE:
  case OPTION_DEBUG_DIR:
    return symbol_option_parse(option, optarg, &server->defaults.symbols, error);
  case 'F':
    return parameters_parse_rate(optarg, &server->defaults.capture.hz, error);
  default:
    return target_option_parse(option, optarg, &server->defaults.bound.target, error);
  }
}

static int check(struct serve *serve, char **rest, struct error *error) {
  struct server_options *server = &serve->server;
  sonde_Target *target = &server->defaults.bound.target;
  if (rest[0])
    return ERROR(error, -EINVAL, "unexpected argument '%s'; an address goes after --listen",
                 rest[0]);
  // The agent lists no threads, so nothing would tell one from a later thread with its id.
  if (target->tids_count)
    return ERROR(error, -EINVAL,
                 "a server cannot keep to single threads; give their process with -p");
  target->all_processes |= !target_is_set(target);
  if (serve->bearer_file && server->guard.user_count)
    return ERROR(error, -EINVAL,
                 "give either --allow-user or --bearer-file; with a token, everyone needs it");
  if (!server->certificate_file != !server->key_file)
    return ERROR(error, -EINVAL, "give both --tls-cert and --tls-key");
  if (target_check(target, rest, error) < 0 ||
      listener_resolve(&server->listener, serve->listen ? serve->listen : ":7117", error) < 0)
    return -EINVAL;
  if (!server->listener.is_loopback && !serve->bearer_file)
    return ERROR(error, -EINVAL,
                 "%s is not a loopback address, so clients need a token: give --bearer-file FILE, "
                 "made with: head -c 24 /dev/urandom | base64",
                 server->listener.host);
  return 0;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {
      TARGET_LONG_OPTIONS,
      {"listen", required_argument, NULL, OPTION_LISTEN},
      {"bearer-file", required_argument, NULL, OPTION_BEARER_FILE},
      {"allow-user", required_argument, NULL, OPTION_ALLOW_USER},
      {"tls-cert", required_argument, NULL, OPTION_TLS_CERT},
      {"tls-key", required_argument, NULL, OPTION_TLS_KEY},
      {"max-profiles", required_argument, NULL, OPTION_MAX_PROFILES},
      {"freq", required_argument, NULL, 'F'},
      SYMBOL_LONG_OPTIONS,
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  struct serve serve = {{.defaults = {global->address,
                                      global->token_file,
                                      {.source_lines = true},
                                      .capture.hz = DEFAULT_HZ},
                         .max_profiles = DEFAULT_MAX_PROFILES}};
  struct server_options *server = &serve.server;
  int status =
      command_parse_options(argc, argv, "+:hF:" TARGET_SHORT_OPTIONS, known, parse_option, &serve);
  if (status != KEEP_GOING)
    return status;
  struct error error;
  if (check(&serve, argv + optind, &error) < 0)
    return command_usage_error("%s", error.message);
  if (serve.bearer_file && token_read(serve.bearer_file, server->guard.token, &error) < 0)
    return command_fail("%s", error.message);
  server->guard.listen_host = server->listener.host;
  if (!global->address && access(SYSTEM_SOCKET_PATH, F_OK) == 0)
    server->defaults.address = "unix:" SYSTEM_SOCKET_PATH;

  allow_caller_of_sudo(&server->guard);
  if (!server->listener.is_loopback && !server->certificate_file)
    log_info("with no --tls-cert, the token and the profiles cross the network unencrypted");
  return server_run(server, &error) < 0 ? command_fail("%s", error.message) : EXIT_SUCCESS;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "serve profiles, metrics and a page over HTTP",
    .help =
        "Usage: sonde [-H ADDRESS] serve [OPTIONS] [TARGET]\n"
        "\n"
        "Serves these until SIGTERM or Ctrl-C. With no -H, the agent is the system service if\n"
        "its socket exists, and otherwise a private one. With no token, only you and root\n"
        "get answers.\n"
        "\n"
        "  /                      the processes by CPU use, and a flame graph on a click\n"
        "  /debug/pprof/profile   a new capture: seconds, pid, name, cgroup, unit, hz, mode, "
        "format\n"
        "  /debug/pprof/history   a recorder's window: id, last, from, to, format\n"
        "  /metrics, /healthz     for Prometheus, and for probes\n"
        "\n"
        "      --listen HOST:PORT  default: 127.0.0.1:7117; port 0 picks a free one\n"
        "      --allow-user USER   with no token, answer this user too; may be repeated\n"
        "      --bearer-file FILE  the token that clients must send; needed beyond loopback\n"
        "      --tls-cert FILE     serve HTTPS with this PEM certificate chain\n"
        "      --tls-key FILE      and this PEM key\n"
        "      --max-profiles N    how many may be under way at once (default: 8)\n"
        "  -F, --freq HZ           the rate of a request that gives none (default: 99)\n"
        "      --no-inline         skip source lines and inlined frames\n"
        "      --debug-dir DIR     also look for separate debug files here; may be repeated\n"
        "\n"
        "TARGET is all that the server shows and profiles: -p PID, --name COMM, --cgroup PATH or\n"
        "--unit NAME, as for `sonde record`. The default is -a, the whole machine.\n",
    .run = run,
};
