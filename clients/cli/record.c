#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "capture/arguments.h"
#include "capture/quality.h"
#include "cli/command.h"
#include "formats/output.h"
#include <errno.h>
#include <inttypes.h>

enum {
  OPTION_DURATION = OPTION_FIRST_OWN,
  OPTION_MODE,
  OPTION_STATS,
  OPTION_NO_INLINE,
  OPTION_DEBUG_DIR,

  KEEP_GOING = -1, // in place of an exit status
  HOTTEST_ROWS = 10,
  PROGRESS_INTERVAL_MS = 250,
  IDLE_HINT_MS = 2000,
};

struct destination {
  const char *path;
  const struct profile_format *format; // NULL for the statistics
  struct output_file *file;
};

struct record {
  struct capture capture;
  struct destination *outputs;
  size_t output_count, profile_output_count;
  const char **debug_dirs;
  size_t debug_dir_count;
  bool is_quiet;
};

static void record_free(struct record *record) {
  capture_free(&record->capture);
  for (size_t i = 0; i < record->output_count; i++)
    output_file_free(record->outputs[i].file);
  free(record->outputs);
  free(record->debug_dirs);
}

static int add_profile_output(struct record *record, const char *path, struct error *error) {
  const struct profile_format *format = profile_format_for(path, error);
  record->outputs[record->output_count++] = (struct destination){path, format};
  record->profile_output_count++;
  // Reading line tables takes time.
  if (format && profile_format_has_lines(format))
    record->capture.naming.inlined_frames_only = false;
  return format ? 0 : -EINVAL;
}

// Returns 1 if the option is not one of ours.
static int parse_option(struct record *record, int option, struct error *error) {
  sonde_ProfileRequest *request = &record->capture.request;
  switch (option) {
  case 'F':
    return rate_parse(optarg, &request->hz, error);
  case 'c':
    if (text_to_u64(optarg, INT64_MAX, &request->period) < 0 || !request->period)
      return ERROR(error, -EINVAL, "'%s' is not a period; give a whole number of events above 0",
                   optarg);
    return 0;
  case 'e':
    if (request->event[0] || strchr(optarg, ',') || strlen(optarg) >= sizeof request->event)
      return ERROR(error, -EINVAL, "a capture samples one event, such as -e page-faults");
    TEXT_COPY(request->event, optarg);
    return 0;
  case OPTION_MODE:
    return capture_mode_parse(optarg, &record->capture.mode, error);
  case OPTION_DURATION:
    return duration_parse(optarg, &request->duration_ns, error);
  case 'o':
    return add_profile_output(record, optarg, error);
  case OPTION_STATS:
    record->outputs[record->output_count++] = (struct destination){optarg};
    return 0;
  case OPTION_NO_INLINE:
    record->capture.naming.source_lines = false;
    return 0;
  case OPTION_DEBUG_DIR:
    record->debug_dirs[record->debug_dir_count++] = optarg;
    return access(optarg, X_OK) == 0 ? 0 : ERROR(error, -errno, "--debug-dir %s: %m", optarg);
  case 'q':
    record->is_quiet = true;
    return 0;
  case 'g': // perf's flag for what is always done
    return 0;
  default: {
    int taken = target_option_parse(option, optarg, &request->target, error);
    return taken < 0 ? taken : !taken;
  }
  }
}

static int parse_options(struct record *record, int argc, char **argv) {
  static const struct option known[] = {
      TARGET_LONG_OPTIONS,
      {"freq", required_argument, NULL, 'F'},
      {"count", required_argument, NULL, 'c'},
      {"event", required_argument, NULL, 'e'},
      {"mode", required_argument, NULL, OPTION_MODE},
      {"duration", required_argument, NULL, OPTION_DURATION},
      {"output", required_argument, NULL, 'o'},
      {"stats", required_argument, NULL, OPTION_STATS},
      {"no-inline", no_argument, NULL, OPTION_NO_INLINE},
      {"debug-dir", required_argument, NULL, OPTION_DEBUG_DIR},
      {"quiet", no_argument, NULL, 'q'},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  struct capture *capture = &record->capture;
  capture->naming = (struct naming_options){true, record->debug_dirs, .inlined_frames_only = true};
  struct error error;
  for (int option; (option = getopt_long(argc, argv, "+:hF:c:e:o:qg" TARGET_SHORT_OPTIONS, known,
                                         NULL)) != -1;) {
    int result = parse_option(record, option, &error);
    if (result)
      return result < 0 ? command_usage_error("%s", error.message)
                        : command_other_option(option, argv);
  }
  capture->command = argv + optind;
  if (target_check(&capture->request.target, capture->command, &error) < 0)
    return command_usage_error("%s", error.message);
  // Most likely `-p $(pidof NAME)` with several pids.
  if (optind < argc && target_is_set(&capture->request.target) &&
      strcmp(argv[optind - 1], "--") != 0)
    return command_usage_error(
        "unexpected argument '%s'; separate ids with commas, and put -- before a command",
        argv[optind]);
  if (capture->request.hz && capture->request.period)
    return command_usage_error("give either -F or -c");
  if (capture->mode > CAPTURE_MODE_CPU && capture->request.event[0])
    return command_usage_error("-e goes only with --mode cpu");
  if (capture->mode == CAPTURE_MODE_WALL && capture->request.target.cpus[0])
    return command_usage_error("-C does not go with --mode wall: a waiting thread is on no CPU");
  if (!record->profile_output_count)
    add_profile_output(record, "sonde.html", &error);
  for (size_t i = 0; i < record->output_count; i++)
    for (size_t j = 0; j < i; j++)
      if (strcmp(record->outputs[i].path, record->outputs[j].path) == 0)
        return command_usage_error("two outputs cannot both go to %s", record->outputs[i].path);
  return KEEP_GOING;
}

static void show_progress(const struct capture *capture, uint64_t elapsed_ns) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  uint64_t samples = capture->recording.sample_count,
           lost = tallies_sum(totals->lost, totals->lost_count);
  fprintf(stderr, "\r\033[Ksonde: %.1f s, %" PRIu64 " samples", (double)elapsed_ns / 1e9, samples);
  if (lost)
    fprintf(stderr, ", %" PRIu64 " lost", lost);
  fprintf(stderr, "%s; %s\r",
          !samples && elapsed_ns > IDLE_HINT_MS * NS_PER_MS ? " (the target is idle)" : "",
          capture->is_stopping ? "stopping" : "Ctrl-C to stop");
}

static void wait_for_end(struct record *record) {
  struct capture *capture = &record->capture;
  const char *terminal = getenv("TERM");
  bool has_progress =
      !record->is_quiet && isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
  for (uint64_t shown_ns = capture->start_ns;
       capture_step(capture, NULL, has_progress ? PROGRESS_INTERVAL_MS : INT32_MAX);) {
    uint64_t now_ns = clock_now_ns();
    // From then on the terminal is the command's.
    has_progress = has_progress && !(capture->launch && launch_has_written(capture->launch) &&
                                     isatty(STDOUT_FILENO));
    if (has_progress && now_ns - shown_ns >= PROGRESS_INTERVAL_MS * NS_PER_MS / 2 &&
        tcgetpgrp(STDERR_FILENO) == getpgrp()) {
      show_progress(capture, now_ns - capture->start_ns);
      shown_ns = now_ns;
    }
  }
  if (has_progress)
    fputs("\033[K", stderr);
  if (capture->call.result < 0)
    log_error("%s; keeping what was captured", capture->call.error.message);
  else if (client_saw_shutdown(capture->client))
    log_info("the capture ended because the agent is shutting down");
}

static int write_output(const struct destination *output, const struct profile *profile,
                        const struct quality *quality, struct error *error) {
  if (output->format)
    return profile_write(profile, output->format, output->file, error);
  AUTO_BUFFER struct buffer json = {0};
  quality_write_json(quality, &json);
  if (json.failed)
    return ERROR(error, -ENOMEM, "out of memory");
  return output_file_commit(output->file, json.data, json.size, error);
}

static int write_results(struct record *record) {
  struct capture *capture = &record->capture;
  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(capture, &quality);
  if (!profile)
    return command_fail("out of memory");
  int status = EXIT_SUCCESS;
  AUTO_BUFFER struct buffer written = {0};
  for (size_t i = 0; i < record->output_count; i++) {
    struct error error;
    if (write_output(&record->outputs[i], profile, &quality, &error) < 0)
      status = command_fail("%s", error.message);
    else if (strcmp(record->outputs[i].path, "-") != 0)
      buffer_printf(&written, "%s%s", written.size ? ", " : "", record->outputs[i].path);
  }
  if (record->is_quiet)
    return status;
  if (capture->recording.sample_count)
    profile_print_hottest(profile, HOTTEST_ROWS, stderr);
  quality_advise(&quality);
  if (written.size)
    log_info("wrote %s", buffer_text(&written));
  log_info("%s", profile_info(profile)->quality);
  return status;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(record_free) struct record record = {0};
  record.outputs = calloc((size_t)argc + 1, sizeof *record.outputs);
  record.debug_dirs = calloc((size_t)argc + 1, sizeof(const char *));
  if (!record.outputs || !record.debug_dirs)
    return command_fail("out of memory");
  int status = parse_options(&record, argc, argv);
  if (status != KEEP_GOING)
    return status;
  struct error error;
  for (size_t i = 0; i < record.output_count; i++)
    if (output_file_open(record.outputs[i].path, &record.outputs[i].file, &error) < 0)
      return command_fail("%s", error.message);

  struct capture *capture = &record.capture;
  status = capture_start(capture, global->address, global->token_file);
  if (status)
    return status;
  AUTO_BUFFER struct buffer title = {0};
  target_describe(&capture->request.target, capture->command, &title);
  if (!record.is_quiet && !capture->launch)
    log_info("sampling %s (%s)%s", buffer_text(&title),
             capture->started.wall_clock ? "wall clock" : capture->started.event,
             capture->request.duration_ns ? "" : " until it exits or Ctrl-C");
  if (!record.is_quiet && capture->started.notice[0])
    log_info("%s", capture->started.notice);
  wait_for_end(&record);
  status = write_results(&record);
  int command_status = capture_finish(capture);
  return command_status ? command_status : status;
}

const struct command record_command = {
    .name = "record",
    .summary = "profile a target, and write a flame graph",
    .help =
        "Usage: sonde [-H ADDRESS] record [OPTIONS] TARGET\n"
        "\n"
        "Samples whole stacks until the duration is over, the target exits or Ctrl-C is\n"
        "pressed, and writes what it has.\n"
        "\n"
        "  -o, --output FILE    .html (default: sonde.html), .svg, .folded, .pb.gz or .pprof;\n"
        "                       - is folded stacks on standard output; may be repeated\n"
        "      --duration TIME  such as 10, 0.5, 500ms or 5m; a COMMAND then gets SIGTERM\n"
        "  -F, --freq HZ        samples for each second of CPU time (default: 999)\n"
        "  -c, --count N        instead of -F: one sample in every N events\n"
        "  -e, --event EVENT    such as page-faults or cache-misses; add :u for user code only\n"
        "                       (default: cycles, or cpu-clock where there are none)\n"
        "      --mode MODE      cpu: sample threads while they run (default)\n"
        "                       wall: also while they wait, by elapsed time\n"
        "                       interrupt: stop running threads briefly; needs no perf events,\n"
        "                       and is the default where they are denied\n"
        "      --stats FILE     also write the quality line as JSON\n"
        "      --no-inline      skip source lines and inlined frames\n"
        "      --debug-dir DIR  also look for separate debug files here; may be repeated\n"
        "  -q, --quiet          print only errors\n"
        "\n" TARGET_HELP,
    .run = run,
};
