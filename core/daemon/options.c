#include "daemon/options.h"

#include "base/log.h"
#include "base/text.h"
#include "proto/rights.h"
#include "sonde/backend.h"
#include <errno.h>
#include <getopt.h>
#include <grp.h>
#include <stdio.h>

enum {
  EXIT_USAGE = 2
};

static const char help[] =
    "Usage: sonded --listen ADDRESS [--listen ADDRESS]... [OPTION]...\n"
    "       sonded --stdio\n"
    "\n"
    "The sonde agent. It stays in the foreground, and shuts down in order on SIGTERM or SIGINT.\n"
    "\n"
    "  --listen ADDRESS   unix:PATH or tcp:HOST:PORT\n"
    "  --stdio            serve one session, with every right, on the standard streams\n"
    "  --token-file FILE  the secret that TCP clients must give\n"
    "  --allow RIGHT,...  add debug or execute to the default status, profile and trace\n"
    "  --group GROUP      also admit this group's members on Unix sockets\n"
    "  --allow-plaintext  allow a TCP address that is not loopback\n"
    "  --module FILE.so   load a backend; may be repeated\n"
    "  -v, --verbose      log each request\n"
    "  -h, --help         show this help\n"
    "  --version          show the version\n";

static int add_address(struct agent_options *options, const char *text, struct error *error) {
  if (options->address_count == LIMIT_LISTENERS)
    return ERROR(error, -E2BIG, "at most %u addresses can be listened on", LIMIT_LISTENERS);
  struct address *address = &options->addresses[options->address_count++];
  int result = address_parse(text, address, error);
  if (result == 0 && address->kind != ADDRESS_UNIX && address->kind != ADDRESS_TCP)
    return ERROR(error, -EINVAL, "the agent listens on unix:PATH or tcp:HOST:PORT, not on '%s'",
                 text);
  return result;
}

static int add_module(struct agent_options *options, const char *path, struct error *error) {
  if (options->module_count == ARRAY_SIZE(options->modules))
    return ERROR(error, -E2BIG, "an agent can have at most %u backends", LIMIT_SERVICES);
  options->modules[options->module_count++] = path;
  return 0;
}

static int set_group(struct agent_options *options, const char *name, struct error *error) {
  uint64_t id;
  if (text_to_u64(name, UINT32_MAX - 1, &id) < 0) {
    const struct group *group = getgrnam(name);
    if (!group)
      return ERROR(error, -ENOENT, "there is no group '%s'", name);
    id = group->gr_gid;
  }
  options->has_group = true;
  options->group = (gid_t)id;
  return 0;
}

static int check_combination(const struct agent_options *options, bool has_token,
                             struct error *error) {
  if (options->stdio == !!options->address_count)
    return ERROR(error, -EINVAL, "give either --listen ADDRESS or --stdio");
  for (size_t i = 0; i < options->address_count; i++)
    if (options->addresses[i].kind == ADDRESS_TCP && !has_token)
      return ERROR(error, -EINVAL,
                   "a TCP address needs --token-file FILE; make one with: "
                   "(umask 077; head -c 24 /dev/urandom | base64 > FILE)");
  return 0;
}

int options_parse(int argc, char **argv, struct agent_options *options) {
  static const struct option known[] = {
      {"listen", required_argument, NULL, 'l'},
      {"stdio", no_argument, NULL, 's'},
      {"token-file", required_argument, NULL, 't'},
      {"allow", required_argument, NULL, 'a'},
      {"group", required_argument, NULL, 'g'},
      {"allow-plaintext", no_argument, NULL, 'p'},
      {"module", required_argument, NULL, 'm'},
      {"verbose", no_argument, NULL, 'v'},
      {"help", no_argument, NULL, 'h'},
      {"version", no_argument, NULL, 'V'},
      {0},
  };
  options->rights = SONDE_RIGHT_STATUS | SONDE_RIGHT_PROFILE | SONDE_RIGHT_TRACE;
  const char *token_file = NULL;
  struct error error;
  int result = 0;
  for (int option; result == 0 && (option = getopt_long(argc, argv, ":vh", known, NULL)) != -1;)
    switch (option) {
    case 'l':
      result = add_address(options, optarg, &error);
      break;
    case 's':
      options->stdio = true;
      break;
    case 't':
      token_file = optarg;
      break;
    case 'a':
      result = rights_parse(optarg, &options->rights, &error);
      break;
    case 'g':
      result = set_group(options, optarg, &error);
      break;
    case 'm':
      result = add_module(options, optarg, &error);
      break;
    case 'p':
      options->allow_plaintext = true;
      break;
    case 'v':
      options->verbose = true;
      break;
    case 'h':
    case 'V':
      fputs(option == 'h' ? help : "sonded " SONDE_VERSION "\n", stdout);
      return EXIT_SUCCESS;
    default:
      result = ERROR(&error, -EINVAL, "'%s' %s", argv[optind - 1],
                     option == ':' ? "needs a value" : "is not an option");
    }
  if (result == 0 && optind < argc)
    result = ERROR(&error, -EINVAL, "unexpected argument '%s'", argv[optind]);
  if (result < 0 || check_combination(options, token_file, &error) < 0) {
    log_error("%s (see sonded --help)", error.message);
    return EXIT_USAGE;
  }
  if (token_file && token_read(token_file, options->token, &error) < 0) {
    log_error("%s", error.message);
    return EXIT_FAILURE;
  }
  return OPTIONS_RUN;
}
