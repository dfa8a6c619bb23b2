#include "base/log.h"
#include "base/text.h"
#include "cli/command.h"
#include "formats/json_text.h"
#include "formats/stream_file.h"
#include "proto/gator.pb.h"
#include "proto/record.h"
#include "trace/driver_capture.h"
#include <errno.h>
#include <inttypes.h>

enum {
  OPTION_ROOT = OPTION_AFTER_DRIVER,
  OPTION_DEPTH,
  OPTION_DRIVER_VERSION,
  OPTION_STREAM,
  OPTION_NAMES,

  DEFAULT_TICK_HZ = 1000,
  DEFAULT_DEPTH = 128,
};

struct gator {
  struct driver_capture capture;
  sonde_GatorRequest request;
  sonde_GatorStarted started;
  const char *data_path, *names_path;
  struct stream_file data, names;
  struct buffer pending;
  uint64_t bytes;
};

static void gator_free(struct gator *gator) {
  driver_capture_free(&gator->capture);
  stream_file_close(&gator->data);
  stream_file_close(&gator->names);
  buffer_free(&gator->pending);
}

static int number_parse(const char *text, const char *what, uint64_t least, uint32_t *number,
                        struct error *error) {
  uint64_t value;
  if (text_to_u64(text, INT32_MAX, &value) < 0 || value < least)
    return ERROR(error, -EINVAL, "'%s' is not %s; give a whole number of %" PRIu64 " or more", text,
                 what, least);
  *number = (uint32_t)value;
  return 0;
}

static int parse_option(void *context, int option, struct error *error) {
  struct gator *gator = context;
  sonde_GatorRequest *request = &gator->request;
  switch (option) {
  case 'o':
    if (gator->data_path)
      return ERROR(error, -EINVAL, "give -o once");
    gator->data_path = optarg;
    return 0;
  case 'F':
    return number_parse(optarg, "a rate", 0, &request->tick_hz, error);
  case OPTION_DEPTH:
    return number_parse(optarg, "a depth", 0, &request->backtrace_depth, error);
  case OPTION_DRIVER_VERSION:
    return number_parse(optarg, "a version", 1, &request->version, error);
  case OPTION_ROOT:
    TEXT_COPY(request->root, optarg);
    return optarg[0] && strlen(optarg) < sizeof request->root
               ? 0
               : ERROR(error, -EINVAL, "--root takes a path of 1 to %zu bytes",
                       sizeof request->root - 1);
  case OPTION_STREAM:
    request->is_local = false;
    return 0;
  case OPTION_NAMES:
    gator->names_path = optarg;
    return 0;
  default:
    return driver_option_parse(&gator->capture, option, optarg, error);
  }
}

static bool paths_clash(const char *one, const char *other) {
  return one && other && strcmp(one, other) == 0;
}

static int parse_options(struct gator *gator, int argc, char **argv) {
  static const struct option known[] = {
      DRIVER_LONG_OPTIONS,
      {"output", required_argument, NULL, 'o'},
      {"freq", required_argument, NULL, 'F'},
      {"depth", required_argument, NULL, OPTION_DEPTH},
      {"driver-version", required_argument, NULL, OPTION_DRIVER_VERSION},
      {"root", required_argument, NULL, OPTION_ROOT},
      {"stream", no_argument, NULL, OPTION_STREAM},
      {"names", required_argument, NULL, OPTION_NAMES},
      {0},
  };
  int status = command_parse_options(argc, argv, "+:ho:F:q", known, parse_option, gator);
  if (status != KEEP_GOING)
    return status;
  const char *stats_path = gator->capture.stats_path;
  if (optind < argc)
    return command_usage_error("unexpected argument '%s'; the driver records the whole machine",
                               argv[optind]);
  if (!gator->data_path)
    return command_usage_error("name the output with -o FILE");
  if (paths_clash(gator->data_path, stats_path) || paths_clash(gator->names_path, stats_path) ||
      paths_clash(gator->data_path, gator->names_path))
    return command_usage_error("two outputs cannot go to the same place");
  if (strcmp(gator->data_path, "-") == 0 && isatty(STDOUT_FILENO))
    return command_usage_error("the driver's data is binary; send it to a file or a pipe");
  return KEEP_GOING;
}

static int take_thread(struct gator *gator, struct cursor payload) {
  sonde_DriverThread thread;
  if (!record_decode(payload, sonde_DriverThread_fields, &thread))
    return -EPROTO;
  struct buffer *out = &gator->names.pending;
  buffer_printf(out, "{\"pid\":%u,\"tid\":%u,\"comm\":", thread.pid, thread.tid);
  json_put_text(out, (const char *)thread.comm.bytes, thread.comm.size);
  json_put(out, "}\n");
  stream_file_drain(&gator->names);
  return 0;
}

static int take_record(void *context, uint64_t type, struct cursor payload) {
  struct gator *gator = context;
  if (type == sonde_DriverRecord_DRIVER_RECORD_THREAD && gator->names_path)
    return take_thread(gator, payload);
  if (type != sonde_GatorRecord_GATOR_RECORD_DATA)
    return 0;
  gator->bytes += cursor_left(&payload);
  buffer_append(&gator->data.pending, payload.at, cursor_left(&payload));
  gator->capture.run.wants_stop |=
      (gator->data.is_live ? stream_file_flush : stream_file_drain)(&gator->data) < 0;
  return 0;
}

static int received(void *context, const uint8_t *data, size_t size) {
  return record_feed(&((struct gator *)context)->pending, data, size, take_record, context);
}

static void announce(const struct gator *gator) {
  const sonde_GatorStarted *started = &gator->started;
  const sonde_GatorRequest *request = &gator->request;
  log_info("reading gator driver %u on %u core%s: tick %" PRIu64 " Hz, depth %" PRIu64
           ", live rate %g ms%s",
           started->version, started->cpu_cores, started->cpu_cores == 1 ? "" : "s",
           started->tick_hz, started->backtrace_depth, (double)started->live_rate_ns / 1e6,
           request->options.duration_ns ? "" : "; Ctrl-C to stop");
  if (started->tick_hz != request->tick_hz || started->backtrace_depth != request->backtrace_depth)
    log_info("the driver did not accept tick %u Hz and depth %u as they were", request->tick_hz,
             request->backtrace_depth);
}

static int report(struct gator *gator) {
  const sonde_GatorStarted *started = &gator->started;
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  json_add_number(&json, json.root, "bytes", gator->bytes);
  json_add_number(&json, json.root, "driver_version", started->version);
  json_add_number(&json, json.root, "cpu_cores", started->cpu_cores);
  json_add_number(&json, json.root, "buffer_bytes", started->buffer_bytes);
  json_add_number(&json, json.root, "tick_hz", started->tick_hz);
  json_add_number(&json, json.root, "backtrace_depth", started->backtrace_depth);
  json_add_number(&json, json.root, "live_rate_ns", started->live_rate_ns);
  char line[96];
  snprintf(line, sizeof line, "%" PRIu64 " bytes in %.1f s", gator->bytes,
           (double)gator->capture.totals.duration_ns / 1e9);
  return driver_capture_report(&gator->capture, line, &json);
}

static int commit(const struct gator *gator, struct stream_file *file) {
  struct error error;
  if (file->path && stream_file_commit(file, &error) < 0)
    return command_fail("%s", error.message);
  if (file->path && !file->is_live && !gator->capture.is_quiet)
    log_info("wrote %s", file->path);
  return EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(gator_free)
  struct gator gator = {
      .request = {.tick_hz = DEFAULT_TICK_HZ, .backtrace_depth = DEFAULT_DEPTH, .is_local = true}};
  int status = parse_options(&gator, argc, argv);
  if (status != KEEP_GOING)
    return status;
  struct error error;
  if (stream_file_open(&gator.data, gator.data_path, &error) < 0 ||
      (gator.names_path && stream_file_open(&gator.names, gator.names_path, &error) < 0))
    return command_fail("%s", error.message);
  struct driver_capture *capture = &gator.capture;
  gator.request.has_options = true;
  gator.request.options = capture->options;
  capture->call = (struct client_call){.service = "gator",
                                       .method = sonde_GatorMethod_GATOR_METHOD_START,
                                       .request_type = sonde_GatorRequest_fields,
                                       .request = &gator.request,
                                       .reply_type = sonde_GatorStarted_fields,
                                       .reply = &gator.started,
                                       .received = received,
                                       .context = &gator};
  if ((status =
           driver_capture_connect(capture, global->address, global->token_file, argv + argc)) ||
      (status = driver_capture_start(capture)))
    return status;
  if (!capture->is_quiet)
    announce(&gator);
  driver_capture_wait(capture);
  status = commit(&gator, &gator.data);
  status |= commit(&gator, &gator.names);
  return report(&gator) | status;
}

const struct command gator_command = {
    .name = "gator",
    .summary = "save the buffer of Arm's legacy gator driver",
    .help =
        "Usage: sonde [-H ADDRESS] gator [OPTIONS] -o FILE\n"
        "\n"
        "Enables the driver and saves its data, byte for byte, until the duration is over or\n"
        "Ctrl-C is pressed.\n"
        "\n"
        "  -o, --output FILE    - is standard output\n"
        "  -F, --freq HZ        the driver's tick; 0 for no sampling (default: 1000)\n"
        "      --depth N        frames in each backtrace (default: 128)\n"
        "      --stream         have frames begin with a response type, as for a live viewer\n"
        "      --names FILE     also write each thread's name at the start, as JSON Lines\n"
        "      --root DIR       where the driver is mounted; needs the execute right (default:\n"
        "                       the agent's $SONDE_GATOR_ROOT, or /dev/gator)\n"
        "      --driver-version N\n"
        "                       the protocol version to expect (default: 21)\n" DRIVER_HELP,
    .run = run,
};
