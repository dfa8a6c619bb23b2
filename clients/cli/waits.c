#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "capture/destinations.h"
#include "capture/quality.h"
#include "cli/filters.h"
#include "cli/sampling.h"
#include "formats/input.h"
#include "formats/wait_listing.h"
#include <errno.h>
#include <inttypes.h>
#include <sys/ioctl.h>

enum {
  OPTION_JSON = OPTION_AFTER_DESTINATIONS,
  OPTION_THRESHOLD,
  OPTION_IDLE,
  OPTION_STACKS,

  DEFAULT_ROWS = 5,
  DEFAULT_COLUMNS = 100,
  FEWEST_COLUMNS = 60,
};

struct waits {
  struct wait_listing_options listing;
  bool has_rows;
  struct filters filters;
  struct capture capture;
  struct destinations outputs;
  struct profile *profile;
};

static void waits_free(struct waits *waits) {
  profile_free(waits->profile);
  filters_free(&waits->filters);
  capture_free(&waits->capture);
  destinations_free(&waits->outputs);
}

static int parse_option(void *context, int option, struct error *error) {
  struct waits *waits = context;
  int result;
  if (option == 'o' && (strcmp(optarg, "-") == 0 || strcmp(optarg, "/dev/stdout") == 0))
    return ERROR(error, -EINVAL, "the list and -o cannot share standard output; give -o a file");
  switch (option) {
  case 'n':
    waits->has_rows = true;
    return rows_parse(optarg, &waits->listing.rows, error);
  case OPTION_JSON:
    waits->listing.as_json = true;
    return 0;
  case OPTION_THRESHOLD:
    return duration_parse(optarg, &waits->listing.longer_than_ns, error);
  case OPTION_IDLE:
    waits->listing.shows_idle = true;
    return 0;
  case OPTION_STACKS:
    waits->listing.shows_whole_stacks = true;
    return 0;
  default:
    if ((result = filters_parse(&waits->filters, option, error)) == OPTION_NOT_TAKEN &&
        (result = destinations_parse(&waits->outputs, option, optarg, error)) == OPTION_NOT_TAKEN)
      result = sampling_option_parse(&waits->capture, option, error);
    return result;
  }
}

// Options may follow the FILEs, but what follows "--" is a COMMAND. Returns where that is.
static int end_of_options(int argc, char **argv) {
  int end = 1;
  while (end < argc && strcmp(argv[end], "--") != 0)
    end++;
  return end;
}

static int parse_options(struct waits *waits, int argc, char **argv) {
  static const struct option known[] = {
      FILTER_LONG_OPTIONS,
      TARGET_LONG_OPTIONS,
      DEBUG_DIR_OPTION,
      {"longer-than", required_argument, NULL, OPTION_THRESHOLD},
      {"rows", required_argument, NULL, 'n'},
      {"json", no_argument, NULL, OPTION_JSON},
      {"idle", no_argument, NULL, OPTION_IDLE},
      {"stacks", no_argument, NULL, OPTION_STACKS},
      {"output", required_argument, NULL, 'o'},
      {"duration", required_argument, NULL, OPTION_DURATION},
      {"freq", required_argument, NULL, 'F'},
      {"source", required_argument, NULL, OPTION_SOURCE},
      {"native", no_argument, NULL, OPTION_NATIVE},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  int status = command_parse_options(argc, argv, ":hn:o:F:" TARGET_SHORT_OPTIONS, known,
                                     parse_option, waits);
  if (!waits->has_rows)
    waits->listing.rows =
        waits->listing.as_json || waits->listing.shows_idle ? SIZE_MAX : DEFAULT_ROWS;
  struct winsize window = {0};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
  waits->listing.columns = window.ws_col ? MAX(window.ws_col, FEWEST_COLUMNS) : DEFAULT_COLUMNS;
  return status;
}

// The other filters come last, so that what they leave out still shows who is idle, and what a
// waker was doing.
static struct profile_filter window_of(const struct waits *waits) {
  const struct profile_filter *filter = &waits->filters.filter;
  return (struct profile_filter){
      .from = filter->from, .to = filter->to, .parse_time = filter->parse_time};
}

static int list(struct waits *waits) {
  const struct profile_info *info = profile_info(waits->profile);
  const struct wait_table *table = profile_waits(waits->profile);
  struct wait_listing_options *listing = &waits->listing;
  if (listing->longer_than_ns && listing->longer_than_ns < info->longer_than_ns)
    log_info("only waits of at least %g ms were kept; for shorter ones, lower --longer-than as you "
             "record",
             (double)info->longer_than_ns / 1e6);
  listing->longer_than_ns = MAX(listing->longer_than_ns, info->longer_than_ns);
  if (table->dropped || info->thinned_waits)
    log_info("to bound memory and cost, %" PRIu64 " waits of the commonest kinds are not listed",
             table->dropped + info->thinned_waits);
  if (info->lost_waits)
    log_info("the agent lost %" PRIu64 " waits; a higher --longer-than as you record makes fewer",
             info->lost_waits);
  AUTO_FREE bool *chosen = profile_filter_waits(waits->profile, &waits->filters.filter);
  if (!chosen)
    return command_fail("out of memory");
  for (size_t i = 0; i < table->count; i++)
    chosen[i] &=
        MAX(table->rows[i].duration_ns, table->rows[i].runnable_ns) >= listing->longer_than_ns;
  listing->chosen = chosen;
  listing->is_filtered = !profile_filter_is_empty(&waits->filters.filter) ||
                         listing->longer_than_ns > info->longer_than_ns;

  AUTO_BUFFER struct buffer text = {0};
  struct output_file *file = NULL;
  struct error error;
  int result = wait_listing_write(waits->profile, listing, &text, &error)
                   ?: output_file_open("-", &file, &error)
                   ?: output_file_commit(file, text.data, text.size, &error);
  output_file_free(file);
  return result < 0 ? command_fail("%s", error.message) : EXIT_SUCCESS;
}

static int list_files(struct waits *waits, char **paths, size_t count) {
  const sonde_ProfileRequest *request = &waits->capture.request;
  if (waits->outputs.count || request->duration_ns || request->hz || request->source[0] ||
      request->runtime_frames)
    return command_usage_error(
        "-o, -F, --duration, --source and --native go only with a TARGET; to "
        "convert a file, use `sonde report`");
  const struct symbol_options *symbols = &waits->outputs.symbols;
  struct input_options input = {.filter = window_of(waits),
                                .symbols = symbols->debug_dirs ? symbols : NULL};
  struct error error;
  if (profile_read_all(paths, count, &input, &waits->profile, &error) < 0)
    return command_fail("%s", error.message);
  const struct profile_info *info = profile_info(waits->profile);
  if (!info->longer_than_ns)
    return command_fail(
        "%s no waits: %s; make one with `sonde record --mode wall -o FILE.sonde`, or dump a "
        "recorder that was started with --mode wall",
        count > 1 ? "these files have" : "this file has",
        strcmp(info->time_name, "cpu") == 0 ? "it is a CPU profile"
        : strcmp(info->time_name, "wall") == 0
            ? "its format, or the sonde that made it, keeps only their sums"
            : "only a wall-clock capture in a .sonde or .html file keeps them");
  if (!info->has_wakers)
    log_info(
        "this capture has no wakers; seeing them needs BPF, and so an agent that runs as root");
  return list(waits);
}

static int start_capture(struct waits *waits, const struct global_options *global) {
  struct capture *capture = &waits->capture;
  struct error error;
  if (waits->outputs.count && destinations_check(&waits->outputs, &error) < 0)
    return command_usage_error("%s", error.message);
  waits->outputs.symbols.inlined_frames_only &= !waits->listing.shows_whole_stacks;
  destinations_follow(&waits->outputs, capture);
  capture->times = PROFILE_TIMES_EXACT;
  capture->request.longer_than_ns = waits->listing.longer_than_ns;
  if (destinations_open(&waits->outputs, &error) < 0 ||
      capture_start(capture, global->address, global->token_file, &error) < 0)
    return command_fail("%s", error.message);
  if (!capture->started.longer_than_ns)
    return command_fail(
        "this agent does not report single waits; upgrade it, or see their sums with "
        "`sonde record --mode wall`");
  AUTO_BUFFER struct buffer title = {0};
  target_describe(&capture->request.target, capture->command, &title);
  if (!capture->run.launch)
    log_info("sampling %s (wall clock)%s", buffer_text(&title),
             capture->request.duration_ns ? "" : " until it exits or Ctrl-C");
  if (capture->started.notice[0])
    log_info("%s", capture->started.notice);
  return run_release(&capture->run);
}

static int list_target(struct waits *waits, const struct global_options *global, char **argv) {
  struct capture *capture = &waits->capture;
  capture->mode = CAPTURE_MODE_WALL;
  int status = sampling_check(capture, argv);
  if (status != KEEP_GOING || (status = start_capture(waits, global)))
    return status;
  while (capture_step(capture, NULL, INT32_MAX))
    destinations_save(&waits->outputs, capture);
  run_explain_end(&capture->run);
  destinations_save(&waits->outputs, capture);
  struct quality quality;
  waits->profile = capture_build_profile(capture, &quality);
  status = !waits->profile ? command_fail("out of memory")
           : destinations_write(&waits->outputs, waits->profile, &(struct buffer){0})
               ? EXIT_SUCCESS
               : EXIT_FAILURE;
  status = run_finish(&capture->run, capture_totals(capture)->end_reason, status);
  if (!waits->profile)
    return status;
  capture_show_notices(capture);
  quality_advise(&quality);
  destinations_sum_up(&waits->outputs, waits->profile);
  struct profile_filter window = window_of(waits);
  struct error error;
  int listed = profile_filter_apply(&waits->profile, &window, &error) < 0
                   ? command_fail("%s", error.message)
                   : list(waits);
  return status ?: listed;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(waits_free) struct waits waits = {0};
  if (destinations_init(&waits.outputs, argc) < 0)
    return command_fail("out of memory");
  int end = end_of_options(argc, argv), status = parse_options(&waits, end, argv);
  if (status != KEEP_GOING)
    return status;
  bool has_files = optind < end,
       has_target = end + 1 < argc || target_is_set(&waits.capture.request.target);
  if (has_files == has_target)
    return command_usage_error(
        "name either a FILE.sonde, or a TARGET such as -p PID or -- COMMAND");
  if (has_files)
    return list_files(&waits, argv + optind, (size_t)(end - optind));
  optind = MIN(end + 1, argc);
  return list_target(&waits, global, argv);
}

const struct command waits_command = {
    .name = "waits",
    .summary = "list the longest waits, and who ended them",
    .help = "Usage: sonde waits [OPTIONS] FILE...\n"
            "       sonde [-H ADDRESS] waits [OPTIONS] TARGET\n"
            "\n"
            "Lists where threads waited longest: when, for what, and which function woke them.\n"
            "Waits with one stack are one entry, and those of idle threads are set apart. A FILE\n"
            "is a .sonde or .html file from `record --mode wall`, or from such a recorder's dump.\n"
            "\n"
            "      --longer-than TIME\n"
            "                       only waits this long (default: all of a FILE, or 10ms)\n"
            "  -n, --rows N         list N entries (default 5, or all with --idle or --json); 0 is "
            "all\n"
            "      --idle           list the waits of idle threads too\n"
            "      --stacks         show whole stacks, with kernel frames and source lines\n"
            "      --json           print each wait, longest first, as JSON\n" DEBUG_DIR_HELP "\n"
            "Filters. RE is an extended regular expression; a waker's functions count "
            "too.\n" FILTER_HELP(
                "waits") "\n"
                         "With a TARGET:\n"
                         "      --duration TIME  such as 10, 0.5, 500ms or 5m; a COMMAND then gets "
                         "SIGTERM\n"
                         "  -o, --output FILE    also save the capture, as `sonde record` would\n"
                         "  -F, --freq HZ        samples for each second (default: 999)\n"
                         "      --source NAME    bpf or perf (default: the best that is allowed)\n"
                         "      --native         also show a language runtime's own C frames\n"
                         "\n" TARGET_HELP,
    .run = run,
};
