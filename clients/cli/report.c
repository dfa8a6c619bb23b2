#include "cli/report.h"

#include "capture/quality.h"
#include "cli/command.h"
#include "formats/detail_listing.h"
#include "formats/input.h"
#include "formats/output.h"
#include "profile/merge.h"
#include "profile/spelling.h"
#include "run/arguments.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
  OPTION_JSON = OPTION_FIRST_OWN,
  OPTION_VALUE,
  OPTION_SORT,
  OPTION_CALLERS,
  OPTION_LINES,
  OPTION_SOURCE_DIR,
  OPTION_SHARES,
  OPTION_FAIL_ABOVE,

  DEFAULT_ROWS = 20,
};

struct destination {
  const char *path;
  const struct profile_format *format;
  struct output_file *file;
};

struct report {
  bool is_comparison;
  struct destination *outputs;
  size_t output_count;
  enum profile_times times;
  bool has_rows, fills_standard_output, wants_listing, compares_shares, has_gate;
  double gate_percent;
  struct listing_options listing;
  struct detail_options details;
  struct input_options input;
  struct symbol_options symbols;
  struct filters filters;
  struct profile *profile, *old;
};

static void report_free(struct report *report) {
  for (size_t i = 0; i < report->output_count; i++)
    output_file_free(report->outputs[i].file);
  free(report->outputs);
  filters_free(&report->filters);
  profile_free(report->profile);
  profile_free(report->old);
}

static int take_output(struct report *report, struct error *error) {
  const struct profile_format *format =
      (report->is_comparison ? comparison_format_for : profile_format_for)(optarg, error);
  if (!format)
    return -EINVAL;
  report->outputs[report->output_count++] = (struct destination){optarg, format};
  report->fills_standard_output |= strcmp(optarg, "-") == 0 || strcmp(optarg, "/dev/stdout") == 0;
  enum profile_times times =
      report->is_comparison ? PROFILE_TIMES_NONE : profile_format_times(format);
  report->times = MAX(report->times, times);
  return 0;
}

static int take_gate(struct report *report, struct error *error) {
  char *end;
  report->has_gate = true;
  report->gate_percent = strtod(optarg, &end);
  return end > optarg && report->gate_percent >= 0 && report->gate_percent < 1e9 &&
                 (!*end || strcmp(end, "%") == 0)
             ? 0
             : ERROR(error, -EINVAL, "--fail-above takes a percentage, such as 10%%, not '%s'",
                     optarg);
}

static int parse_option(void *context, int option, struct error *error) {
  struct report *report = context;
  switch (option) {
  case 'o':
    return take_output(report, error);
  case 'n':
    report->has_rows = true;
    return rows_parse(optarg, &report->listing.rows, error);
  case OPTION_JSON:
    report->listing.as_json = true;
    return 0;
  case OPTION_VALUE:
    report->input.value = optarg;
    return 0;
  case OPTION_SORT:
    return sort_order_parse(optarg, &report->listing.is_by_total, error);
  case OPTION_CALLERS:
    report->details.callers_of = optarg;
    return 0;
  case OPTION_LINES:
    report->details.lines_of = optarg;
    return 0;
  case OPTION_SOURCE_DIR:
    report->details.source_dir = optarg;
    return 0;
  case OPTION_SHARES:
    report->compares_shares = true;
    return 0;
  case OPTION_FAIL_ABOVE:
    return take_gate(report, error);
  case OPTION_DEBUG_DIR:
    return symbol_option_parse(option, optarg, &report->symbols, error);
  default:
    return filters_parse(&report->filters, option, error);
  }
}

#define SHARED_OPTIONS                                                                             \
  {"output", required_argument, NULL, 'o'}, {"rows", required_argument, NULL, 'n'},                \
      {"json", no_argument, NULL, OPTION_JSON}, {"value", required_argument, NULL, OPTION_VALUE},  \
      {"sort", required_argument, NULL, OPTION_SORT}, FILTER_LONG_OPTIONS,                         \
      {"help", no_argument, NULL, 'h'}, DEBUG_DIR_OPTION

static int parse_options(struct report *report, int argc, char **argv) {
  static const struct option report_options[] = {
      SHARED_OPTIONS,
      {"callers", required_argument, NULL, OPTION_CALLERS},
      {"lines", required_argument, NULL, OPTION_LINES},
      {"source-dir", required_argument, NULL, OPTION_SOURCE_DIR},
      {0},
  };
  static const struct option diff_options[] = {
      SHARED_OPTIONS,
      {"shares", no_argument, NULL, OPTION_SHARES},
      {"fail-above", required_argument, NULL, OPTION_FAIL_ABOVE},
      {0},
  };
  int status = command_parse_options(
      argc, argv, ":ho:n:", report->is_comparison ? diff_options : report_options, parse_option,
      report);
  if (status != KEEP_GOING)
    return status;
  const struct detail_options *details = &report->details;
  if (details->callers_of && details->lines_of &&
      strcmp(details->callers_of, details->lines_of) != 0)
    return command_usage_error("--callers and --lines go together only for one function");
  bool asks_for_listing =
      report->has_rows || report->listing.as_json || details->callers_of || details->lines_of;
  if (asks_for_listing && report->fills_standard_output)
    return command_usage_error("the list and -o cannot share standard output; give -o a file");
  report->wants_listing = asks_for_listing || !report->output_count ||
                          (report->is_comparison && !report->fills_standard_output);
  if (!report->has_rows)
    report->listing.rows = report->listing.as_json ? SIZE_MAX : DEFAULT_ROWS;
  report->input.filter = report->filters.filter;
  report->input.needs_no_times = report->times == PROFILE_TIMES_NONE;
  report->input.needs_only_coarse_times = report->times == PROFILE_TIMES_COARSE;
  const char *servers = getenv("DEBUGINFOD_URLS");
  report->input.symbols =
      report->symbols.debug_dirs || (servers && *servers) ? &report->symbols : NULL;
  return KEEP_GOING;
}

static int check_paths(const struct report *report, char **paths, int count) {
  if (report->is_comparison ? count != 2 : count == 0)
    return command_usage_error(report->is_comparison
                                   ? "name two profiles, the old one first"
                                   : "name one profile or more, or - for standard input");
  int standard_inputs = 0;
  for (int i = 0; i < count; i++)
    standard_inputs += strcmp(paths[i], "-") == 0;
  return standard_inputs > 1 ? command_usage_error("only one profile can come from standard input")
                             : KEEP_GOING;
}

// A part, the empty file of a failed step, or a mistyped filter would pass the gate.
static int check_evidence(const struct report *report, char **paths, struct error *error) {
  const struct profile *sides[] = {report->old, report->profile};
  bool is_filtered = !profile_filter_is_empty(&report->input.filter);
  for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
    bool is_partial = profile_info(sides[i])->is_partial;
    if (is_partial || (!is_filtered && !profile_total(sides[i])))
      return ERROR(error, -ENODATA, "%s is %s, so --fail-above cannot judge it", paths[i],
                   is_partial ? "incomplete" : "empty");
  }
  return profile_total(report->old) || profile_total(report->profile)
             ? 0
             : ERROR(error, -ENODATA, "the filters leave nothing for --fail-above to judge");
}

static int read_inputs(struct report *report, char **paths, size_t count, struct error *error) {
  if (!report->is_comparison)
    return profile_read_all(paths, count, &report->input, &report->profile, error);
  int result = profile_read_all(paths, 1, &report->input, &report->old, error)
                   ?: profile_read_all(paths + 1, 1, &report->input, &report->profile, error)
                   ?: profile_check_kinds(report->old, report->profile, "compare", error) ?: profiles_spell_alike(&report->old, &report->profile, false, error);
  if (result < 0)
    return result;
  if (report->has_gate && (result = check_evidence(report, paths, error)) < 0)
    return result;
  struct profile_info info = *profile_info(report->profile);
  info.compares_shares = report->compares_shares;
  profile_set_info(report->profile, &info);
  return 0;
}

static int print_listing(const struct report *report, struct error *error) {
  AUTO_BUFFER struct buffer text = {0};
  struct output_file *file = NULL;
  int result =
      report->details.callers_of || report->details.lines_of
          ? detail_listing_write(report->profile, &report->listing, &report->details, &text, error)
          : listing_write(report->profile, report->old, &report->listing, &text, error);
  if (result == 0)
    result = output_file_open("-", &file, error);
  if (result == 0)
    result = output_file_commit(file, text.data, text.size, error);
  output_file_free(file);
  return result;
}

static int judge(const struct report *report) {
  AUTO_BUFFER struct buffer sentences = {0};
  struct error error;
  int result = listing_write_regressions(report->profile, report->old, report->gate_percent,
                                         &sentences, &error);
  sentences_log(&sentences);
  return result < 0 ? command_fail("%s", error.message) : result ? EXIT_REGRESSION : EXIT_SUCCESS;
}

int report_run(int argc, char **argv, bool is_comparison) {
  CLEANUP(report_free)
  struct report report = {is_comparison, calloc((size_t)argc, sizeof *report.outputs),
                          .listing.has_heading = true, .symbols.source_lines = true};
  if (!report.outputs)
    return command_fail("out of memory");
  int status = parse_options(&report, argc, argv);
  if (status != KEEP_GOING ||
      (status = check_paths(&report, argv + optind, argc - optind)) != KEEP_GOING)
    return status;
  struct error error;
  for (size_t i = 0; i < report.output_count; i++)
    if (output_file_open(report.outputs[i].path, &report.outputs[i].file, &error) < 0)
      return command_fail("%s", error.message);
  if (read_inputs(&report, argv + optind, (size_t)(argc - optind), &error) < 0)
    return command_fail("%s", error.message);

  status = EXIT_SUCCESS;
  for (size_t i = 0; i < report.output_count; i++) {
    const struct destination *output = &report.outputs[i];
    if (comparison_write(report.profile, report.old, output->format, output->file, &error) < 0)
      status = command_fail("%s", error.message);
  }
  if (report.wants_listing && print_listing(&report, &error) < 0)
    status = command_fail("%s", error.message);
  return status == EXIT_SUCCESS && report.has_gate ? judge(&report) : status;
}

static int run(UNUSED const struct global_options *global, int argc, char **argv) {
  return report_run(argc, argv, false);
}

const struct command report_command = {
    .name = "report",
    .summary = "list, filter, merge or convert saved profiles",
    .help = "Usage: sonde report [OPTIONS] FILE...\n"
            "\n"
            "Lists the hottest functions in the sum of the FILEs: what sonde wrote, or any tool's\n"
            "pprof or folded stacks, gzipped or not. - is standard input.\n"
            "\n"
            "  -o, --output FILE    convert instead, to any format of `sonde record`; - is folded\n"
            "                       stacks on standard output; may be repeated\n"
            "      --callers FUNCTION\n"
            "                       show its callers and callees; a name, or else an RE\n"
            "      --lines FUNCTION show its time by source line\n"
            "      --source-dir DIR where the source files are, if they have "
            "moved\n" REPORT_OPTIONS_HELP,
    .run = run,
};
