#include "cli/report.h"

#include "base/text.h"
#include "cli/command.h"
#include "formats/input.h"
#include "formats/listing.h"
#include "formats/output.h"
#include <getopt.h>
#include <string.h>

enum {
  DEFAULT_ROWS = 20,
};

struct destination {
  const char *path;
  const struct profile_format *format;
  struct output_file *file;
};

struct report {
  struct destination *outputs;
  size_t output_count;
  struct listing_options listing;
  bool wants_listing;
  const char *value;
  struct profile *profile, *old;
};

static void report_free(struct report *report) {
  for (size_t i = 0; i < report->output_count; i++)
    output_file_free(report->outputs[i].file);
  free(report->outputs);
  profile_free(report->profile);
  profile_free(report->old);
}

static int parse_options(struct report *report, int argc, char **argv, bool is_comparison) {
  static const struct option options[] = {
      {"output", required_argument, NULL, 'o'}, {"rows", required_argument, NULL, 'n'},
      {"json", no_argument, NULL, 'j'},         {"value", required_argument, NULL, 'V'},
      {"help", no_argument, NULL, 'h'},         {0},
  };
  struct error error;
  uint64_t rows = 0;
  bool has_rows = false, fills_standard_output = false;
  for (int option; (option = getopt_long(argc, argv, ":ho:n:", options, NULL)) != -1;) {
    if (option == 'o') {
      const struct profile_format *format =
          (is_comparison ? comparison_format_for : profile_format_for)(optarg, &error);
      if (!format)
        return command_usage_error("%s", error.message);
      report->outputs[report->output_count++] = (struct destination){optarg, format};
      fills_standard_output |= strcmp(optarg, "-") == 0 || strcmp(optarg, "/dev/stdout") == 0;
    } else if (option == 'n') {
      if (text_to_u64(optarg, UINT32_MAX, &rows) < 0)
        return command_usage_error("--rows takes a whole number, not '%s'", optarg);
      has_rows = true;
    } else if (option == 'j') {
      report->listing.as_json = true;
    } else if (option == 'V') {
      report->value = optarg;
    } else {
      return command_other_option(option, argv);
    }
  }
  bool asks_for_listing = has_rows || report->listing.as_json;
  if (asks_for_listing && fills_standard_output)
    return command_usage_error("the list and -o cannot share standard output; give -o a file");
  report->wants_listing =
      asks_for_listing || !report->output_count || (is_comparison && !fills_standard_output);
  report->listing.rows = rows ? (size_t)rows : asks_for_listing ? SIZE_MAX : DEFAULT_ROWS;
  return KEEP_GOING;
}

// "" if the file does not say, as folded stacks do not.
static const char *sampled_kind(const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  return info->time_name[0] ? info->time_name : info->event_name;
}

static int read_inputs(struct report *report, char **paths, bool is_comparison) {
  struct error error;
  if (is_comparison && profile_read(*paths++, report->value, &report->old, &error) < 0)
    return command_fail("%s", error.message);
  if (profile_read(*paths, report->value, &report->profile, &error) < 0)
    return command_fail("%s", error.message);
  if (!is_comparison)
    return KEEP_GOING;
  const char *before = profile_info(report->old)->count_name;
  const char *now = profile_info(report->profile)->count_name;
  if (strcmp(before, now) == 0) {
    before = sampled_kind(report->old);
    now = sampled_kind(report->profile);
  }
  if (before[0] && now[0] && strcmp(before, now) != 0)
    return command_fail("cannot compare %s with %s; give two profiles of one kind", before, now);
  return KEEP_GOING;
}

static int print_listing(const struct report *report, struct error *error) {
  AUTO_BUFFER struct buffer text = {0};
  struct output_file *file = NULL;
  int result = listing_write(report->profile, report->old, &report->listing, &text, error);
  if (result == 0)
    result = output_file_open("-", &file, error);
  if (result == 0)
    result = output_file_commit(file, text.data, text.size, error);
  output_file_free(file);
  return result;
}

int report_run(int argc, char **argv, int input_count) {
  CLEANUP(report_free) struct report report = {.listing.has_heading = true};
  report.outputs = calloc((size_t)argc, sizeof *report.outputs);
  if (!report.outputs)
    return command_fail("out of memory");
  bool is_comparison = input_count == 2;
  int status = parse_options(&report, argc, argv, is_comparison);
  if (status != KEEP_GOING)
    return status;
  char **paths = argv + optind;
  if (argc - optind != input_count)
    return command_usage_error(is_comparison ? "name two profiles, the old one first"
                                             : "name one profile, or - for standard input");
  if (is_comparison && strcmp(paths[0], "-") == 0 && strcmp(paths[1], "-") == 0)
    return command_usage_error("only one profile can come from standard input");

  struct error error;
  for (size_t i = 0; i < report.output_count; i++)
    if (output_file_open(report.outputs[i].path, &report.outputs[i].file, &error) < 0)
      return command_fail("%s", error.message);
  status = read_inputs(&report, paths, is_comparison);
  if (status != KEEP_GOING)
    return status;

  status = EXIT_SUCCESS;
  for (size_t i = 0; i < report.output_count; i++) {
    const struct destination *output = &report.outputs[i];
    if (comparison_write(report.profile, report.old, output->format, output->file, &error) < 0)
      status = command_fail("%s", error.message);
  }
  if (report.wants_listing && print_listing(&report, &error) < 0)
    status = command_fail("%s", error.message);
  return status;
}

static int run(UNUSED const struct global_options *global, int argc, char **argv) {
  return report_run(argc, argv, 1);
}

const struct command report_command = {
    .name = "report",
    .summary = "list a saved profile's hottest functions, or convert it",
    .help = "Usage: sonde report [OPTIONS] FILE\n"
            "\n"
            "Lists the hottest functions of FILE: a page that sonde wrote, a pprof profile or\n"
            "folded stacks, gzipped or not. - is standard input.\n"
            "\n"
            "  -o, --output FILE  convert it instead, to .html, .svg, .folded, .pb.gz or .pprof;\n"
            "                     - is folded stacks on standard output; may be "
            "repeated\n" REPORT_OPTIONS_HELP,
    .run = run,
};
