#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "capture/destinations.h"
#include "capture/quality.h"
#include "cli/command.h"
#include "cli/target.h"
#include "latency/report.h"
#include "latency/selection.h"
#include "profile/amount.h"
#include "proto/tally.h"
#include <errno.h>

enum {
  OPTION_DURATION = OPTION_AFTER_DESTINATIONS,
  OPTION_SLOWER_THAN,
  OPTION_MAX_SLOWDOWN,
  OPTION_JSON,
  OPTION_NATIVE,
  OPTION_SOURCE,
  OPTION_FUNCTION = 1, // as getopt gives a word that is no option
};

struct latency {
  struct capture capture;
  struct destinations outputs;
  sonde_LatencyRequest request;
  struct timings timings;
  struct selection selection;
  bool as_json, is_ready, has_refused;
};

static void latency_free(struct latency **latency) {
  if (!*latency)
    return;
  capture_free(&(*latency)->capture);
  destinations_free(&(*latency)->outputs);
  selection_free(&(*latency)->selection);
  timings_free(&(*latency)->timings);
  free(*latency);
}

static int parse_option(void *context, int option, struct error *error) {
  struct latency *latency = context;
  sonde_ProfileRequest *request = &latency->capture.request;
  int result;
  switch (option) {
  case OPTION_FUNCTION:
    if (!optarg[0] || latency->selection.pattern_count >= LIMIT_LATENCY_FUNCTIONS)
      return ERROR(error, -EINVAL, "give from 1 to %u functions, each with a name",
                   LIMIT_LATENCY_FUNCTIONS);
    result = selection_add_pattern(&latency->selection, optarg);
    return result < 0 ? ERROR(error, result, "out of memory") : 0;
  case OPTION_DURATION:
    return duration_parse(optarg, &request->duration_ns, error);
  case OPTION_SLOWER_THAN:
    return duration_parse(optarg, &latency->request.slower_than_ns, error);
  case OPTION_MAX_SLOWDOWN:
    if (cpu_share_parse(optarg, &latency->request.slowdown_ppm, error) < 0)
      return ERROR(error, -EINVAL, "'%s' is not a slowdown such as 1%%, or 100%% for no limit",
                   optarg);
    return 0;
  case OPTION_JSON:
    latency->as_json = true;
    return 0;
  case OPTION_NATIVE:
    request->runtime_frames = sonde_RuntimeFrames_RUNTIME_FRAMES_WITH_NATIVE;
    return 0;
  case OPTION_SOURCE:
    TEXT_COPY(request->source, optarg);
    return strcmp(optarg, "perf") == 0 ? 0 : ERROR(error, -EINVAL, "--source can only be perf");
  default:
    result = destinations_parse(&latency->outputs, option, optarg, error);
    return result == OPTION_NOT_TAKEN ? target_option_parse(option, optarg, &request->target, error)
                                      : result;
  }
}

static int parse_options(struct latency *latency, int argc, char **argv) {
  static const struct option known[] = {
      {"duration", required_argument, NULL, OPTION_DURATION},
      {"slower-than", required_argument, NULL, OPTION_SLOWER_THAN},
      {"max-slowdown", required_argument, NULL, OPTION_MAX_SLOWDOWN},
      {"json", no_argument, NULL, OPTION_JSON},
      {"native", no_argument, NULL, OPTION_NATIVE},
      {"source", required_argument, NULL, OPTION_SOURCE},
      {"output", required_argument, NULL, 'o'},
      {"quiet", no_argument, NULL, 'q'},
      SYMBOL_LONG_OPTIONS,
      TARGET_LONG_OPTIONS,
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  int status =
      command_parse_options(argc, argv, "-:h" TARGET_SHORT_OPTIONS DESTINATION_SHORT_OPTIONS, known,
                            parse_option, latency);
  if (status != KEEP_GOING)
    return status;
  if (!latency->selection.pattern_count)
    return command_usage_error("give a function to time");
  latency->capture.command = argv + optind;
  if ((status = command_check_target(&latency->capture.request.target, argv)) != KEEP_GOING)
    return status;
  struct error error;
  if (latency->outputs.count && destinations_check(&latency->outputs, &error) < 0)
    return command_usage_error("%s", error.message);
  if (latency->outputs.count && !latency->request.slower_than_ns)
    return command_usage_error("-o writes the stacks of slow calls, and so needs --slower-than");
  if (latency->as_json && destinations_use_standard_output(&latency->outputs))
    return command_usage_error("--json and -o - cannot both go to standard output");
  return KEEP_GOING;
}

static void redirect(struct capture *capture, const sonde_ProfileRequest *request) {
  struct latency *latency = CONTAINER_OF(capture, struct latency, capture);
  latency->request.has_profile = true;
  latency->request.profile = *request;
  latency->request.function_count = latency->selection.function_count;
  if (!latency->request.slower_than_ns)
    latency->request.profile.runtime_frames = sonde_RuntimeFrames_RUNTIME_FRAMES_NONE;
  if (request->target.at_exec)
    TEXT_COPY(latency->request.program, capture->command[0]);
  capture->call.service = "probe";
  capture->call.method = sonde_ProbeMethod_PROBE_METHOD_LATENCY;
  capture->call.request_type = sonde_LatencyRequest_fields;
  capture->call.request = &latency->request;
}

// Returns false once the stream has ended.
static bool step(struct latency *latency) {
  struct capture *capture = &latency->capture;
  if (selection_update(&latency->selection) < 0) {
    log_error("out of memory");
    run_stop(&capture->run);
  } else if (latency->selection.is_full && !latency->has_refused) {
    latency->has_refused = true;
    log_error("more than %u functions match; give a narrower pattern", LIMIT_LATENCY_FUNCTIONS);
    // That would end a command that is running.
    if (!capture->run.launch)
      run_stop(&capture->run);
  }
  // What came while the agent was being answered has been taken in already.
  bool is_waiting = !latency->timings.has_state || latency->is_ready;
  return capture_step(capture, NULL, is_waiting ? INT32_MAX : 0);
}

static size_t log_unmatched(const struct selection *selection, const char *ending) {
  size_t count = 0;
  for (size_t i = 0; i < selection->pattern_count; i++)
    if (!selection->wanted[i].has_matched && ++count)
      log_error("no function matches '%s'%s", selection->wanted[i].pattern.text, ending);
  return count;
}

static void announce(const struct latency *latency) {
  const struct capture *capture = &latency->capture;
  if (latency->outputs.is_quiet || capture->run.launch || capture->call.is_done ||
      latency->selection.is_full)
    return;
  AUTO_BUFFER struct buffer title = {0};
  target_describe(&capture->request.target, capture->command, &title);
  size_t count = 0;
  for (size_t i = 0; i < latency->timings.names.count; i++)
    count += !latency->timings.all[i].refusal[0];
  if (latency->timings.state.refusal[0])
    log_error("%s", latency->timings.state.refusal);
  log_unmatched(&latency->selection, " so far; a library that loads later may have it");
  log_info("timing %zu function%s in %s%s", count, count == 1 ? "" : "s", buffer_text(&title),
           capture->request.duration_ns ? "" : " until it exits or Ctrl-C");
}

static void write_summary(const struct latency_report *report, const struct quality *quality,
                          struct buffer *out) {
  uint64_t calls = 0;
  for (size_t i = 0; i < report->timings->names.count; i++)
    calls += report->timings->all[i].calls;
  const sonde_ProfileTotals *totals = capture_totals(quality->capture);
  buffer_printf(out, "%s calls timed in %.1f s; probes took about %s from the target",
                amount_in("count", (double)calls).text,
                (double)profile_info(report->profile)->duration_ns / 1e9,
                amount_in("nanoseconds", (double)report->timings->state.cost_ns).text);
  if (report->slower_than_ns)
    buffer_printf(
        out, "; stacks of slow calls: %s, with %s truncated",
        amount_in("count", (double)quality->capture->recording.sample_count).text,
        amount_in("count", (double)tallies_sum(totals->truncated, totals->truncated_count)).text);
  buffer_printf(out, "; agent: %.1f ms CPU, %.1f MiB peak memory, %.1f ms longest stall",
                (double)totals->agent_cpu_ns / 1e6, (double)totals->agent_peak_rss_bytes / MIB,
                (double)totals->longest_stall_ns / 1e6);
}

static int check_matches(const struct latency *latency) {
  if (latency->selection.is_full)
    return EXIT_FAILURE;
  log_unmatched(&latency->selection,
                "; it may be inlined everywhere, or its file stripped (see --debug-dir)");
  for (size_t i = 0; i < latency->timings.names.count; i++)
    if (latency->timings.all[i].is_probed && !latency->timings.state.refusal[0])
      return EXIT_SUCCESS;
  return EXIT_FAILURE;
}

static int finish(struct latency *latency) {
  struct capture *capture = &latency->capture;
  const sonde_ProfileTotals *totals = capture_totals(capture);
  struct quality quality;
  AUTO_PROFILE struct profile *profile = capture_build_profile(capture, &quality);
  struct latency_report report = {&latency->timings, profile,
                                  .slower_than_ns = latency->request.slower_than_ns,
                                  .lost_stacks = tallies_sum(totals->lost, totals->lost_count)};
  AUTO_BUFFER struct buffer text = {0}, caveats = {0}, summary = {0};
  int status = EXIT_SUCCESS;
  text.failed = !profile || slow_calls_gather(&report.slow, profile) < 0;
  if (!text.failed) {
    (latency->as_json ? latency_report_write_json : latency_report_write_table)(&report, &text);
    latency_report_write_caveats(&report, &caveats);
    quality_write_problems(&quality, &caveats);
    write_summary(&report, &quality, &summary);
    slow_calls_weigh(profile, buffer_text(&summary));
    status = destinations_write(&latency->outputs, profile, &summary) ? status : EXIT_FAILURE;
  }
  slow_calls_free(&report.slow);
  // A command has its last word first.
  status = run_finish(&capture->run, totals->end_reason, status);
  if (text.failed)
    return command_fail("out of memory");
  int fd = destinations_use_standard_output(&latency->outputs) ? STDERR_FILENO : STDOUT_FILENO;
  int result = file_write_all(fd, text.data, text.size);
  if (result < 0)
    return command_fail("cannot write the result: %s", strerror(-result));
  int matched = check_matches(latency);
  if (!latency->outputs.is_quiet || matched)
    sentences_log(&caveats);
  if (!latency->outputs.is_quiet)
    capture_show_notices(capture);
  if (!matched)
    destinations_sum_up(&latency->outputs, profile);
  return status ?: matched;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(latency_free) struct latency *latency = calloc(1, sizeof *latency);
  if (!latency || destinations_init(&latency->outputs, argc) < 0)
    return command_fail("out of memory");
  struct capture *capture = &latency->capture;
  latency->selection = (struct selection){capture, &latency->timings};
  int status = parse_options(latency, argc, argv);
  if (status != KEEP_GOING)
    return status;
  struct error error;
  if (destinations_open(&latency->outputs, &error) < 0)
    return command_fail("%s", error.message);
  capture->symbols = latency->outputs.symbols;
  capture->symbols.source_lines &= latency->request.slower_than_ns != 0;
  capture->symbols.inlined_frames_only = false;
  capture->times = PROFILE_TIMES_EXACT;
  capture->redirect = redirect;
  capture->recording.decoder.read_other = timings_read_record;
  capture->recording.decoder.other_context = &latency->timings;
  if (capture_start(capture, global->address, global->token_file, &error) < 0)
    return command_fail("%s", error.message);
  while (!latency->timings.has_state && step(latency))
    continue;
  latency->is_ready = true;
  if (latency->selection.is_full && capture->run.launch)
    return check_matches(latency);
  announce(latency);
  if ((status = run_release(&capture->run)))
    return status;
  while (step(latency))
    continue;
  run_explain_end(&capture->run);
  return finish(latency);
}

const struct command latency_command = {
    .name = "latency",
    .summary = "time each call of some functions, and keep the stacks of slow ones",
    .help =
        "Usage: sonde [-H ADDRESS] latency [OPTIONS] FUNCTION... TARGET\n"
        "\n"
        "Counts and times calls until the duration is over, the target exits or Ctrl-C is\n"
        "pressed. A FUNCTION is a name as profiles show it, and may have the wildcards * and ?.\n"
        "It needs root, and an agent with the right probe or debug.\n"
        "\n"
        "      --duration TIME  such as 10, 0.5, 500ms or 5m; a COMMAND then gets SIGTERM\n"
        "      --slower-than TIME  keep the stacks of calls that take this long, such as 500us\n"
        "      --max-slowdown N%  take busy probes out for a while to stay within this\n"
        "                       (default: 5%; 100% never does)\n"
        "      --json           print JSON\n"
        "  -o, --output FILE    write the slow calls' stacks, weighed by their time, in any "
        "format\n"
        "                       of `sonde record`; may be repeated\n"
        "      --native         also show a language runtime's own C frames\n"
        "      --source perf    attach by perf events, as on a kernel before 6.6\n" SYMBOL_HELP
        "  -q, --quiet          print only the result and errors\n"
        "\n"
        "TARGET is one of these. Threads and children that start later are followed.\n"
        "  -p, --pid PID,...    running processes\n"
        "      --name COMM      every process that has this name now\n"
        "  -G, --cgroup PATH    a cgroup and those below it\n"
        "      --unit NAME      a systemd unit, such as nginx\n"
        "  -- COMMAND...        a command to run; after another TARGET, it only sets the "
        "duration\n",
    .run = run,
};
