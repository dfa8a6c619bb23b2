#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/target.h"
#include "formats/stream_file.h"
#include "proto/perftool.pb.h"
#include "run/arguments.h"
#include "run/run.h"
#include "trace/driver_capture.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

enum {
  OPTION_GRACE = OPTION_AFTER_DRIVER,
  OPTION_CALL_GRAPH,
  OPTION_CSV,
  OPTION_COLLECT,
  OPTION_MAX_SIZE,
  OPTION_DIRECT,
  OPTION_CONCURRENT,
};

static const char *const tool_names[] = {"record", "stat", "mem"};

struct perf {
  sonde_PerfRequest request;
  char *const *command;
  bool has_output, collects, is_quiet;
  const char *path;
  struct stream_file output;

  struct run run;
  struct client_call call;
  sonde_PerfStarted started;
  sonde_PerfExit exit;
};

static int output_received(void *context, const uint8_t *data, size_t size) {
  struct stream_file *output = context;
  buffer_append(&output->pending, data, size);
  return stream_file_flush(output);
}

static void perf_free(struct perf *perf) {
  run_free(&perf->run);
  stream_file_close(&perf->output);
}

static int small_size_parse(const char *text, uint32_t *bytes, struct error *error) {
  uint64_t size = 0;
  int result = bytes_parse(text, &size, error);
  *bytes = (uint32_t)MIN(size, UINT32_MAX); // the agent names its limit
  return result;
}

static int call_graph_parse(const char *text, sonde_PerfRequest *request, struct error *error) {
  static const char *const names[] = {"no", "fp", "dwarf", "lbr"};
  size_t length = strcspn(text, ",");
  request->stack_bytes = 0;
  for (unsigned i = 0; i < ARRAY_SIZE(names); i++)
    if (length == strlen(names[i]) && strncasecmp(text, names[i], length) == 0) {
      request->call_graph = (sonde_PerfCallGraph)i;
      return text[length] ? small_size_parse(text + length + 1, &request->stack_bytes, error) : 0;
    }
  return ERROR(error, -EINVAL, "'%s' is not a call graph; give fp, dwarf, dwarf,SIZE or lbr", text);
}

static int events_add(const char *text, sonde_PerfRequest *request, struct error *error) {
  char copy[sizeof request->events];
  TEXT_COPY(copy, text);
  const char *events = text_trim(copy);
  size_t length = strlen(request->events);
  if (!events[0] || length + 1 + strlen(text) >= sizeof copy)
    return ERROR(error, -EINVAL, "-e takes 1 to %zu bytes of events in all", sizeof copy - 2);
  snprintf(request->events + length, sizeof copy - length, "%s%s", length ? "," : "", events);
  return 0;
}

static int parse_option(void *context, int option, struct error *error) {
  struct perf *perf = context;
  sonde_PerfRequest *request = &perf->request;
  uint64_t number = 0;
  int result;
  switch (option) {
  case 'e':
    return events_add(optarg, request, error);
  case 'F':
    return rate_parse(optarg, &request->hz, error);
  case 'c':
    return period_parse(optarg, &request->period, error);
  case 'g':
    return request->call_graph ? 0 : call_graph_parse("fp", request, error);
  case OPTION_CALL_GRAPH:
    return call_graph_parse(optarg, request, error);
  case 'I':
    if (text_to_u64(optarg, INT32_MAX, &number) < 0 || !number)
      return ERROR(error, -EINVAL, "'%s' is not an interval; give whole milliseconds", optarg);
    request->interval_ms = (uint32_t)number;
    return 0;
  case 'x':
  case OPTION_CSV:
    if (option == 'x' && strcmp(optarg, ",") != 0)
      return ERROR(error, -EINVAL, "the only separator is a comma: -x,");
    request->stat_format = sonde_PerfStatFormat_PERF_STAT_FORMAT_CSV;
    return 0;
  case 'j':
    request->stat_format = sonde_PerfStatFormat_PERF_STAT_FORMAT_JSON;
    return 0;
  case OPTION_DURATION:
    return duration_parse(optarg, &request->duration_ns, error);
  case OPTION_GRACE:
    result = duration_parse(optarg, &number, error);
    request->grace_ms = (uint32_t)MIN((number + NS_PER_MS - 1) / NS_PER_MS, UINT32_MAX);
    return result;
  case 'o':
    if (perf->has_output)
      return ERROR(error, -EINVAL, "perf has one output, so give -o once");
    perf->has_output = true;
    perf->path = optarg;
    return 0;
  case OPTION_MAX_SIZE:
  case OPTION_COLLECT:
    perf->collects = true;
    return option == OPTION_MAX_SIZE ? small_size_parse(optarg, &request->max_bytes, error) : 0;
  case OPTION_DIRECT:
    request->to_descriptor = true;
    return 0;
  case OPTION_CONCURRENT:
    request->concurrent = true;
    return 0;
  case 'q':
    perf->is_quiet = true;
    return 0;
  default:
    return target_option_parse(option, optarg, &request->target, error);
  }
}

static int parse_options(struct perf *perf, int argc, char **argv) {
  static const struct option known[] = {
      TARGET_LONG_OPTIONS,
      {"event", required_argument, NULL, 'e'},
      {"freq", required_argument, NULL, 'F'},
      {"count", required_argument, NULL, 'c'},
      {"call-graph", required_argument, NULL, OPTION_CALL_GRAPH},
      {"interval-print", required_argument, NULL, 'I'},
      {"csv", no_argument, NULL, OPTION_CSV},
      {"json", no_argument, NULL, 'j'},
      {"field-separator", required_argument, NULL, 'x'},
      {"duration", required_argument, NULL, OPTION_DURATION},
      {"grace", required_argument, NULL, OPTION_GRACE},
      {"output", required_argument, NULL, 'o'},
      {"collect", no_argument, NULL, OPTION_COLLECT},
      {"max-size", required_argument, NULL, OPTION_MAX_SIZE},
      {"direct", no_argument, NULL, OPTION_DIRECT},
      {"concurrent", no_argument, NULL, OPTION_CONCURRENT},
      {"quiet", no_argument, NULL, 'q'},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  sonde_PerfRequest *request = &perf->request;
  int status = command_parse_options(argc, argv, "+:he:F:c:gI:x:jo:q" TARGET_SHORT_OPTIONS, known,
                                     parse_option, perf);
  if (status != KEEP_GOING || (status = command_check_target(&request->target, argv)) != KEEP_GOING)
    return status;
  perf->command = argv + optind;
  bool is_stat = request->tool == sonde_PerfTool_PERF_TOOL_STAT;
  if (is_stat && (request->hz || request->period || request->call_graph))
    return command_usage_error("-F, -c, -g and --call-graph are not for perf stat");
  if (!is_stat && (request->interval_ms || request->stat_format))
    return command_usage_error("-I, --csv and --json are only for perf stat");
  if (request->hz && request->period)
    return command_usage_error("give either -F or -c");
  if (perf->collects && (request->to_descriptor || request->concurrent))
    return command_usage_error("--direct and --concurrent are only for a streamed run");
  // perf stat does not notice a failed write, so a cut file would pass for a whole one.
  if (is_stat && request->to_descriptor)
    return command_usage_error("--direct is not for perf stat");
  if (!is_stat && strcmp(perf->path, "-") == 0 && isatty(STDOUT_FILENO))
    return command_usage_error(
        "perf's data is binary; give -o FILE, or pipe it to perf report -i -");
  return KEEP_GOING;
}

static int perf_attach(struct perf *perf, const struct global_options *global,
                       struct error *error) {
  int result = run_connect(&perf->run, global->address, global->token_file, perf->command, error);
  if (result < 0)
    return result;
  run_catch_signals(&perf->run);
  perf->run.distrusts_silence = true;
  sonde_PerfRequest request = perf->request;
  request.has_target = true;
  run_target_command(&perf->run, &request.target);
  perf->call = (struct client_call){.service = "perftool",
                                    .method = perf->collects ? sonde_PerfMethod_PERF_METHOD_COLLECT
                                                             : sonde_PerfMethod_PERF_METHOD_STREAM,
                                    .request_type = sonde_PerfRequest_fields,
                                    .request = &request,
                                    .reply_type = sonde_PerfStarted_fields,
                                    .reply = &perf->started,
                                    .end_type = sonde_PerfExit_fields,
                                    .end = &perf->exit,
                                    .received = output_received,
                                    .context = &perf->output,
                                    .passed_fd = request.to_descriptor ? &perf->output.fd : NULL};
  return run_start(&perf->run, &perf->call, error);
}

static void perf_announce(const struct perf *perf) {
  bool can_be_stopped = perf->started.id.size && !client_is_private(perf->run.client);
  if (perf->is_quiet || (perf->run.launch && !can_be_stopped))
    return;
  AUTO_BUFFER struct buffer title = {0};
  target_describe(&perf->request.target, perf->command, &title);
  char id[2 * sizeof perf->started.id.bytes + 1];
  text_from_bytes_hex(id, perf->started.id.bytes, perf->started.id.size);
  log_info("perf %s is attached to %s%s%s%s", tool_names[perf->request.tool], buffer_text(&title),
           perf->request.duration_ns ? "" : " until it exits or Ctrl-C",
           can_be_stopped ? "; its id is " : "", can_be_stopped ? id : "");
}

static int perf_write(struct perf *perf) {
  struct stream_file *output = &perf->output;
  struct error error = perf->call.error;
  if (perf->call.result < 0 && !output->failure)
    return output->is_live ? command_fail("%s", error.message)
                           : command_fail("%s; %s was not written", error.message, perf->path);
  // With --direct, the agent did the writing.
  struct stat status;
  if (!output->is_live && fstat(output->fd, &status) == 0)
    output->written = (uint64_t)status.st_size;
  return stream_file_commit(output, &error) < 0 ? command_fail("%s", error.message) : EXIT_SUCCESS;
}

static void perf_sum_up(const struct perf *perf) {
  const struct stream_file *output = &perf->output;
  if (perf->exit.warnings[0])
    log_info("perf says: %s", perf->exit.warnings);
  if (strcmp(perf->exit.end_reason, "size") == 0)
    log_info("the run was cut short at its size limit; a streamed run has none");
  else if (client_saw_shutdown(perf->run.client))
    log_info("the run ended because the agent is shutting down");
  if (!output->is_live && !perf->is_quiet)
    log_info("wrote %s (%llu bytes)", perf->path, (unsigned long long)output->written);
}

static int run_tool(const struct global_options *global, int argc, char **argv) {
  sonde_PerfTool tool = sonde_PerfTool_PERF_TOOL_RECORD;
  while (tool + 1 < ARRAY_SIZE(tool_names) && strcmp(argv[0], tool_names[tool]) != 0)
    tool++;
  CLEANUP(perf_free) struct perf perf = {.request.tool = tool};
  perf.path = tool == sonde_PerfTool_PERF_TOOL_STAT ? "-" : "perf.data";
  int status = parse_options(&perf, argc, argv);
  if (status != KEEP_GOING)
    return status;
  struct error error;
  if (stream_file_open(&perf.output, perf.path, &error) < 0)
    return command_fail("%s", error.message);
  // A profile can hold the contents of stacks.
  if (!perf.output.is_live)
    fchmod(perf.output.fd, 0600);
  // What a command prints must not end up inside binary data.
  if (tool != sonde_PerfTool_PERF_TOOL_STAT && strcmp(perf.path, "-") == 0)
    dup2(STDERR_FILENO, STDOUT_FILENO);
  if (perf_attach(&perf, global, &error) < 0)
    return command_fail("%s", error.message);
  perf_announce(&perf);
  if (perf.run.launch && perf.call.is_done)
    return command_fail("'%s' was not run: %s", perf.command[0],
                        perf.call.result < 0 ? perf.call.error.message
                                             : "perf had already stopped");
  if ((status = run_release(&perf.run)))
    run_stop(&perf.run);
  run_wait(&perf.run);
  if (status)
    return status;
  // `sonde perf stop` and the agent's shutdown end a run as Ctrl-C does.
  perf.run.is_stopping |=
      strcmp(perf.exit.end_reason, "stop") == 0 || strcmp(perf.exit.end_reason, "cancel") == 0;
  // The file is written at once, but nothing is said until a command has had its last word.
  int written = perf_write(&perf);
  status = run_finish(&perf.run, perf.exit.end_reason, written);
  if (written == EXIT_SUCCESS)
    perf_sum_up(&perf);
  return status;
}

static int stop_by_id(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {{"help", no_argument, NULL, 'h'}, {0}};
  int option = getopt_long(argc, argv, ":h", known, NULL);
  if (option != -1)
    return command_other_option(option, argv);
  sonde_PerfStopRequest request = {.id.size = sizeof request.id.bytes};
  const char *id = optind + 1 == argc ? text_trim(argv[optind]) : "";
  if (strlen(id) != 2 * sizeof request.id.bytes || id[strspn(id, "0123456789abcdefABCDEF")])
    return command_usage_error("give the id that the run printed: 32 hexadecimal digits");
  if (!global->address)
    return command_usage_error("name the run's agent with -H ADDRESS");
  for (size_t i = 0; i < request.id.size; i++)
    request.id.bytes[i] = (uint8_t)strtoul((char[]){id[2 * i], id[2 * i + 1], 0}, NULL, 16);
  struct client *client = NULL;
  struct client_call call = {.service = "perftool",
                             .method = sonde_PerfMethod_PERF_METHOD_STOP,
                             .request_type = sonde_PerfStopRequest_fields,
                             .request = &request};
  int result = client_connect(global->address, global->token_file, &client, &call.error);
  if (result == 0)
    result = client_call(client, &call);
  client_close(client);
  return result < 0 ? command_fail("%s", call.error.message) : EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct command actions[] = {
      {"record", .run = run_tool},
      {"stat", .run = run_tool},
      {"mem", .run = run_tool},
      {"stop", .run = stop_by_id},
  };
  return command_run_action(actions, ARRAY_SIZE(actions), global, argc, argv);
}

const struct command perf_command = {
    .name = "perf",
    .summary = "run perf record, stat or mem through the agent, confined",
    .help = "Usage: sonde [-H ADDRESS] perf record|stat|mem [OPTIONS] TARGET\n"
            "       sonde -H ADDRESS perf stop ID\n"
            "\n"
            "Runs the perf of the agent's machine until the duration is over, the target exits,\n"
            "Ctrl-C is pressed or the run is stopped by its id, and writes perf's own output.\n"
            "\n"
            "  -o, --output FILE    default: perf.data, or for stat - (standard output)\n"
            "      --duration TIME  such as 10, 0.5, 500ms or 5m; a COMMAND then gets SIGTERM\n"
            "  -e, --event EVENTS   such as cycles:u,sched:sched_switch; may be repeated\n"
            "      --collect        the agent holds the output, and sends it if perf succeeds\n"
            "      --max-size SIZE  collect, and stop at this size (default and limit: 64M)\n"
            "      --concurrent     start even if the agent has another streamed run\n"
            "      --grace TIME     for perf to finish before it is killed (default: 5s)\n"
            "  -q, --quiet          print only errors and warnings\n"
            "For record and mem:\n"
            "  -F, --freq HZ        samples a second (default: perf's)\n"
            "  -c, --count N        instead of -F: one sample in every N events\n"
            "      --call-graph HOW fp, lbr, or dwarf[,SIZE], which needs the debug right\n"
            "  -g                   the same as --call-graph fp\n"
            "      --direct         perf writes the output itself; needs a Unix socket\n"
            "For stat:\n"
            "  -I, --interval-print MS  print the counts at this interval\n"
            "  -x, or --csv         comma-separated values instead of text\n"
            "  -j, --json           JSON Lines instead of text\n"
            "\n" TARGET_HELP,
    .run = run,
};
