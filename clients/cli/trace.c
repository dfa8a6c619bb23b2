#include "base/log.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/target.h"
#include "formats/json_text.h"
#include "proto/record.h"
#include "proto/trace.pb.h"
#include "trace/driver_capture.h"
#include "trace/format_choice.h"
#include "trace/stacks.h"
#include <errno.h>
#include <inttypes.h>

// Limit: outputs. Past it: refused.
#define LIMIT_TRACE_OUTPUTS 8U

enum {
  OPTION_FILTER = OPTION_AFTER_DRIVER,
  OPTION_BUFFER_SIZE,
  OPTION_FORMAT,
  OPTION_LIST,
  OPTION_JSON,
  OPTION_STACKS,
};

struct trace {
  struct driver_capture capture;
  sonde_TraceRequest request;
  sonde_TraceStarted started;
  char *const *command;
  size_t last_events; // where the latest -e began
  const char *format_name;
  bool is_listing, lists_json, has_stacks;
  struct trace_stacks stacks;
  const char *paths[LIMIT_TRACE_OUTPUTS];
  size_t path_count;
  struct trace_writer writers[LIMIT_TRACE_OUTPUTS];
  bool is_written[LIMIT_TRACE_OUTPUTS];
  struct decoder decoder;
  // Decoding costs more than tracing does. Unless someone is reading along it waits until the end,
  // so that it neither disturbs the target nor makes the kernel's buffers overflow.
  struct stream_file spool;
};

static void trace_free(struct trace *trace) {
  trace_stacks_free(&trace->stacks);
  driver_capture_free(&trace->capture);
  for (size_t i = 0; i < trace->path_count; i++)
    trace_writer_close(&trace->writers[i]);
  decoder_free(&trace->decoder);
  stream_file_close(&trace->spool);
}

static int add_events(struct trace *trace, const char *list, struct error *error) {
  sonde_TraceRequest *request = &trace->request;
  trace->last_events = request->events_count;
  AUTO_FREE char *copy = strdup(list);
  for (char *rest = copy, *word; (word = strsep(&rest, ", \t\r\n"));) {
    if (!(word = text_trim(word))[0])
      continue;
    if (request->events_count == ARRAY_SIZE(request->events))
      return ERROR(error, -EINVAL,
                   "at most %zu events can be named; use a pattern such as 'sched:*'",
                   ARRAY_SIZE(request->events));
    if (strlen(word) >= sizeof request->events->pattern)
      return ERROR(error, -EINVAL, "'%s' is too long to be an event", word);
    TEXT_COPY(request->events[request->events_count].pattern, word);
    request->events_count++;
  }
  return request->events_count > trace->last_events
             ? 0
             : ERROR(error, -EINVAL, "the list of events is empty");
}

static int add_filter(struct trace *trace, const char *filter, struct error *error) {
  sonde_TraceRequest *request = &trace->request;
  if (!request->events_count || request->events[trace->last_events].filter[0])
    return ERROR(error, -EINVAL, "each --filter follows the -e that it applies to");
  if (!filter[0] || strlen(filter) >= sizeof request->events->filter)
    return ERROR(error, -EINVAL, "a filter has 1 to %zu bytes", sizeof request->events->filter - 1);
  for (size_t i = trace->last_events; i < request->events_count; i++)
    TEXT_COPY(request->events[i].filter, filter);
  return 0;
}

static int parse_option(struct trace *trace, int option, struct error *error) {
  switch (option) {
  case 'e':
    return add_events(trace, optarg, error);
  case OPTION_FILTER:
    return add_filter(trace, optarg, error);
  case OPTION_BUFFER_SIZE:
    return bytes_parse(optarg, &trace->request.buffer_bytes, error);
  case 'o':
    if (trace->path_count == LIMIT_TRACE_OUTPUTS)
      return ERROR(error, -EINVAL, "a trace has at most %u outputs", LIMIT_TRACE_OUTPUTS);
    trace->paths[trace->path_count++] = optarg;
    return 0;
  case OPTION_FORMAT:
    trace->format_name = optarg;
    return 0;
  case OPTION_LIST:
    trace->is_listing = true;
    return 0;
  case OPTION_STACKS:
    trace->has_stacks = true;
    return 0;
  case OPTION_JSON:
    trace->lists_json = true;
    return 0;
  default: {
    int result = driver_option_parse(&trace->capture, option, optarg, error);
    return result == OPTION_NOT_TAKEN
               ? target_option_parse(option, optarg, &trace->request.target, error)
               : result;
  }
  }
}

static int check_outputs(struct trace *trace, struct error *error) {
  if (!trace->path_count)
    trace->paths[trace->path_count++] = "-";
  if (trace->lists_json && !trace->format_name)
    trace->format_name = json_lines_format.name;
  for (size_t i = 0; i < trace->path_count; i++) {
    const char *path = trace->paths[i], *stats = trace->capture.stats_path;
    bool is_repeated = stats && strcmp(path, stats) == 0;
    for (size_t j = 0; j < i; j++)
      is_repeated |= strcmp(path, trace->paths[j]) == 0;
    if (is_repeated)
      return ERROR(error, -EINVAL, "two outputs cannot both go to %s", path);
    if (!trace_format_for(trace->format_name, path, error))
      return -EINVAL;
  }
  return 0;
}

static int parse_options(struct trace *trace, int argc, char **argv) {
  static const struct option known[] = {
      TARGET_LONG_OPTIONS,
      DRIVER_LONG_OPTIONS,
      {"event", required_argument, NULL, 'e'},
      {"filter", required_argument, NULL, OPTION_FILTER},
      {"buffer-size", required_argument, NULL, OPTION_BUFFER_SIZE},
      {"output", required_argument, NULL, 'o'},
      {"format", required_argument, NULL, OPTION_FORMAT},
      {"list", no_argument, NULL, OPTION_LIST},
      {"json", no_argument, NULL, OPTION_JSON},
      {"stacks", no_argument, NULL, OPTION_STACKS},
      {0},
  };
  struct error error;
  for (int option;
       (option = getopt_long(argc, argv, "+:he:o:q" TARGET_SHORT_OPTIONS, known, NULL)) != -1 ||
       (trace->is_listing && optind < argc);) {
    int result = option == -1 ? add_events(trace, argv[optind++], &error)
                              : parse_option(trace, option, &error);
    if (result)
      return command_option_not_taken(result, &error, option, argv);
  }
  const sonde_Target *target = &trace->request.target;
  trace->command = argv + optind;
  if (trace->is_listing)
    return target_is_set(target) || trace->path_count
               ? command_usage_error("--list takes only patterns and --json")
               : KEEP_GOING;
  if (!trace->request.events_count)
    return command_usage_error("name an event, such as -e sched:sched_switch; --list shows them");
  int status = command_check_target(target, argv);
  if (status == KEEP_GOING && check_outputs(trace, &error) < 0)
    return command_usage_error("%s", error.message);
  return status;
}

struct listing {
  bool is_json;
  struct buffer pending, out;
};

static int listing_add(void *context, uint64_t type, struct cursor payload) {
  struct listing *listing = context;
  if (type != sonde_TraceRecord_TRACE_RECORD_EVENT_NAME)
    return 0;
  AUTO_FREE char *name = strndup((const char *)payload.at, cursor_left(&payload));
  if (!name || listing->out.size > LIMIT_TRACE_HEADER_BYTES)
    return -ENOMEM;
  text_make_printable(name);
  if (listing->is_json) {
    json_put(&listing->out, listing->out.size ? ",\n  " : "[\n  ");
    json_put_text(&listing->out, name, strlen(name));
  } else {
    buffer_printf(&listing->out, "%s\n", name);
  }
  return 0;
}

static int listing_received(void *context, const uint8_t *data, size_t size) {
  return record_feed(&((struct listing *)context)->pending, data, size, listing_add, context);
}

static int list_events(struct trace *trace) {
  sonde_TraceListRequest request = {trace->request.events_count};
  memcpy(request.events, trace->request.events, sizeof request.events);
  struct listing listing = {trace->lists_json};
  struct client_call call = {.service = "trace",
                             .method = sonde_TraceMethod_TRACE_METHOD_LIST,
                             .request_type = sonde_TraceListRequest_fields,
                             .request = &request,
                             .received = listing_received,
                             .context = &listing};
  int result = client_call(trace->capture.run.client, &call);
  if (listing.is_json)
    json_put(&listing.out, listing.out.size ? "\n]\n" : "[]\n");
  CLEANUP(stream_file_close) struct stream_file file = {0};
  if (result == 0 && (result = stream_file_open(&file, "-", &call.error)) == 0) {
    buffer_append(&file.pending, listing.out.data, listing.out.size);
    file.pending.failed |= listing.out.failed;
    result = stream_file_commit(&file, &call.error);
  }
  buffer_free(&listing.pending);
  buffer_free(&listing.out);
  return result < 0 ? command_fail("%s", call.error.message) : EXIT_SUCCESS;
}

static int open_outputs(struct trace *trace, struct error *error) {
  const sonde_Target *target = &trace->request.target;
  trace->decoder = (struct decoder){trace->writers, trace->path_count, target->all_processes,
                                    target->cpus[0], target->no_inherit && !target->all_processes};
  bool is_live = false, is_costly = false;
  for (size_t i = 0; i < trace->path_count; i++) {
    const struct trace_format *format =
        trace_format_for(trace->format_name, trace->paths[i], error);
    int result =
        trace_writer_open(&trace->writers[i], format, &trace->decoder, trace->paths[i], error);
    if (result < 0)
      return result;
    is_live |= trace->writers[i].file.is_live;
    is_costly |= trace_format_needs_events(format);
  }
  if (trace->has_stacks && !is_costly)
    return ERROR(error, -EINVAL, "a .dat file holds no stacks; add another output");
  if (trace->has_stacks) {
    trace->decoder.find_stack = trace_stacks_find;
    trace->decoder.stack_context = &trace->stacks;
  }
  // Stacks get their names at the end.
  return is_costly && (!is_live || trace->has_stacks)
             ? stream_file_open_scratch(&trace->spool, trace->paths[0], error)
             : 0;
}

static int decode(void *context, const uint8_t *data, size_t size) {
  struct trace *trace = context;
  int result = decoder_feed(&trace->decoder, data, size);
  bool has_taker = false;
  for (size_t i = 0; i < trace->path_count; i++) {
    struct stream_file *file = &trace->writers[i].file;
    has_taker |= (file->is_live ? stream_file_flush(file) : file->failure) == 0;
  }
  trace->capture.run.wants_stop |= !has_taker;
  return result;
}

static int spool(void *context, const uint8_t *data, size_t size) {
  struct trace *trace = context;
  buffer_append(&trace->spool.pending, data, size);
  return stream_file_drain(&trace->spool);
}

static int start(struct trace *trace) {
  struct driver_capture *capture = &trace->capture;
  sonde_TraceRequest *request = &trace->request;
  AUTO_BUFFER struct buffer title = {0};
  target_describe(&request->target, trace->command, &title);
  request->has_target = request->has_options = true;
  request->options = capture->options;
  request->target.at_exec = run_target_command(&capture->run, &request->target);
  capture->call = (struct client_call){.service = "trace",
                                       .method = sonde_TraceMethod_TRACE_METHOD_START,
                                       .request_type = sonde_TraceRequest_fields,
                                       .request = request,
                                       .reply_type = sonde_TraceStarted_fields,
                                       .reply = &trace->started,
                                       .received = trace->spool.path ? spool : decode,
                                       .context = trace};
  struct error error;
  if (trace->has_stacks &&
      trace_stacks_start(&trace->stacks, capture->run.client, request, &error) < 0)
    return command_fail("%s", error.message);
  int status = driver_capture_start(capture);
  if (!status && !capture->is_quiet && trace->started.omits_memory)
    log_info("buffers and file names in system calls are left empty: some of these events copy a "
             "program's data, which needs the right 'debug' (sonded --allow debug)");
  if (!status && !capture->is_quiet && !capture->run.launch)
    log_info("tracing %s (%u kind%s of event)%s", buffer_text(&title), trace->started.event_count,
             trace->started.event_count == 1 ? "" : "s",
             capture->options.duration_ns ? "" : " until it exits or Ctrl-C");
  return status;
}

static int write_outputs(struct trace *trace) {
  int status = EXIT_SUCCESS, result = 0;
  struct error error;
  if (trace->has_stacks && trace_stacks_finish(&trace->stacks, &error) < 0 &&
      trace->capture.call.result == 0)
    status = command_fail("some stacks are missing: %s", error.message);
  if (trace->spool.path) {
    int spooled = stream_file_flush(&trace->spool);
    result = stream_file_replay(&trace->spool, 0, decode, trace);
    result = result < 0 ? result : spooled;
    stream_file_close(&trace->spool);
  }
  int finished = decoder_finish(&trace->decoder);
  if (result < 0 || (result = finished) < 0)
    status = command_fail("cannot decode the whole trace: %s", strerror(-result));
  for (size_t i = 0; i < trace->path_count; i++) {
    trace->is_written[i] = trace_writer_commit(&trace->writers[i], &error) >= 0;
    if (!trace->is_written[i])
      status = command_fail("%s", error.message);
  }
  return status;
}

static void list_outputs(const struct trace *trace) {
  for (size_t i = 0; i < trace->path_count && !trace->capture.is_quiet; i++)
    if (trace->is_written[i] && !trace->writers[i].file.is_live)
      log_info("wrote %s%s", trace->paths[i],
               trace->writers[i].format == &timeline_format && !trace->decoder.has_switches
                   ? "; for scheduling slices, add -e sched:sched_switch with no filter"
                   : "");
}

static int report(struct trace *trace) {
  const sonde_DriverTotals *totals = &trace->capture.totals;
  const struct decoder *decoder = &trace->decoder;
  const struct {
    const char *reason;
    uint64_t count;
  } losses[] = {
      // Without the agent's last word, the pages tell of some.
      {"overwritten", MAX(totals->events_overwritten, decoder->lost_in_gaps)},
      {"dropped", totals->events_dropped},
      {"unread", totals->events_unread},
      {"malformed", decoder->malformed},
  };
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  json_add_number(&json, json.root, "events", decoder->events);
  json_object *reasons = json_add(&json, json.root, "lost_by_reason", json_object_new_object());
  AUTO_BUFFER struct buffer why = {0}, line = {0};
  uint64_t lost = 0;
  for (size_t i = 0; i < ARRAY_SIZE(losses); i++)
    if (losses[i].count) {
      buffer_printf(&why, "%s%" PRIu64 " %s", lost ? ", " : " (", losses[i].count,
                    losses[i].reason);
      json_add_number(&json, reasons, losses[i].reason, losses[i].count);
      lost += losses[i].count;
    }
  json_add_number(&json, json.root, "lost", lost);
  json_add_number(&json, json.root, "seen", decoder->events + lost);
  json_add_number(&json, json.root, "names_lost", totals->names_lost);
  json_add_number(&json, json.root, "buffer_bytes", trace->started.buffer_bytes);
  buffer_printf(&line, "%" PRIu64 " events in %.1f s, %" PRIu64 " lost%s%s", decoder->events,
                (double)totals->duration_ns / 1e9, lost, buffer_text(&why), lost ? ")" : "");
  if (trace->has_stacks) {
    json_add_number(&json, json.root, "without_stack", trace->stacks.unmatched);
    buffer_printf(&line, ", %" PRIu64 " without a stack", trace->stacks.unmatched);
  }
  if (totals->names_lost)
    buffer_printf(&line, ", %" PRIu64 " forks or renames missed, so names may be out of date",
                  totals->names_lost);
  if (losses[0].count && !trace->capture.is_quiet)
    log_info("the kernel's buffers overflowed; raise --buffer-size, or trace fewer events");
  return driver_capture_report(&trace->capture, buffer_text(&line), &json);
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(trace_free) struct trace trace = {0};
  int status = parse_options(&trace, argc, argv);
  if (status != KEEP_GOING)
    return status;
  struct error error;
  if (!trace.is_listing && open_outputs(&trace, &error) < 0)
    return command_fail("%s", error.message);
  status =
      driver_capture_connect(&trace.capture, global->address, global->token_file, trace.command);
  if (status || trace.is_listing)
    return status ? status : list_events(&trace);
  if ((status = start(&trace)) || (status = run_release(&trace.capture.run)))
    return status;
  while (trace.has_stacks && run_step(&trace.capture.run, NULL, INT32_MAX))
    trace_stacks_step(&trace.stacks);
  driver_capture_wait(&trace.capture);
  // The files are written at once, but nothing is said until a command has had its last word.
  status = run_finish(&trace.capture.run, trace.capture.totals.end_reason, write_outputs(&trace));
  list_outputs(&trace);
  int reported = report(&trace);
  return status ?: reported;
}

const struct command trace_command = {
    .name = "trace",
    .summary = "record the kernel's trace events",
    .help =
        "Usage: sonde [-H ADDRESS] trace -e EVENT... [OPTIONS] TARGET\n"
        "       sonde [-H ADDRESS] trace --list [--json] [PATTERN...]\n"
        "\n"
        "Records every one of the chosen events until the duration is over, the target\n"
        "exits or Ctrl-C is pressed, and writes what it has.\n"
        "\n"
        "  -e, --event EVENT,.. SYSTEM:EVENT, SYSTEM or EVENT, with * and ?; may be repeated\n"
        "      --filter TEST    for the -e before it, such as 'fd == 1 && count > 100'\n"
        "      --stacks         give each event its user stack; all is then written at the end\n"
        "  -o, --output FILE    .txt, .jsonl, .json (for the Perfetto UI) or .dat (for\n"
        "                       trace-cmd); may be repeated (default: text on standard output)\n"
        "      --format FORMAT  text, jsonl, json or dat, whatever the output's name\n"
        "      --json           the same as --format jsonl\n"
        "      --buffer-size SIZE\n"
        "                       the kernel's buffer for each CPU (default: 4M)\n" DRIVER_HELP
        "      --list           show the events that the agent's kernel has\n"
        "\n" TARGET_HELP,
    .run = run,
};
