#include "base/log.h"
#include "base/text.h"
#include "bench/harness.h"
#include "bench/render.h"
#include "cli/command.h"
#include "formats/output.h"
#include "run/arguments.h"
#include "run/interrupts.h"
#include <errno.h>

// Limit: one measurement. Past it: refused.
#define LIMIT_BENCH_DURATION_S 600

enum {
  OPTION_DURATION = OPTION_FIRST_OWN,
  OPTION_JSON,
  OPTION_MARKDOWN,
  OPTION_LIST,
  OPTION_WORK,
  OPTION_AGAINST,

  SUITE_NAME = 1, // what getopt returns for a word that is no option
};

typedef void results_writer(const struct bench_results *results, struct buffer *out);

struct destination {
  const char *path;
  results_writer *write;
  struct output_file *file;
};

struct invocation {
  struct bench bench;
  uint64_t chosen;       // a bit for each suite
  results_writer *print; // NULL for text, which is printed suite by suite
  struct destination *outputs;
  size_t output_count;
};

static void invocation_free(struct invocation *invocation) {
  bench_close(&invocation->bench);
  for (size_t i = 0; i < invocation->output_count; i++)
    output_file_free(invocation->outputs[i].file);
  free(invocation->outputs);
}

static int add_output(struct invocation *invocation, const char *path, struct error *error) {
  static const struct {
    const char *extension;
    results_writer *write;
  } kinds[] = {{".svg", bench_write_plot},
               {".json", bench_write_json},
               {".md", bench_write_markdown},
               {".txt", bench_write_text}};
  const char *extension = strrchr(path, '.');
  for (size_t i = 0; extension && i < ARRAY_SIZE(kinds); i++)
    if (strcasecmp(extension, kinds[i].extension) == 0) {
      invocation->outputs[invocation->output_count++] = (struct destination){path, kinds[i].write};
      return 0;
    }
  return ERROR(error, -EINVAL, "%s: an output's name ends in .svg, .json, .md or .txt", path);
}

static int choose_suite(struct invocation *invocation, const char *name, struct error *error) {
  uint64_t chosen = 0;
  AUTO_BUFFER struct buffer names = {0};
  const struct bench_suite *suite;
  for (size_t i = 0; (suite = bench_suite_at(i)); i++) {
    if (strcasecmp(name, suite->name) == 0 || (strcasecmp(name, "all") == 0 && !suite->is_long))
      chosen |= UINT64_C(1) << i;
    buffer_printf(&names, "%s, ", suite->name);
  }
  invocation->chosen |= chosen;
  return chosen ? 0
                : ERROR(error, -EINVAL,
                        "'%s' is not a suite; choose from %sall, and put -- before a command", name,
                        buffer_text(&names));
}

static int rates_parse(struct bench *bench, const char *text, struct error *error) {
  AUTO_FREE char *copy = strdup(text);
  if (!copy)
    return ERROR(error, -ENOMEM, "out of memory");
  for (char *rest = copy, *word; (word = strsep(&rest, ","));) {
    if (bench->rate_count == LIMIT_BENCH_RATES)
      return ERROR(error, -EINVAL, "give at most %d rates", LIMIT_BENCH_RATES);
    if (rate_parse(text_trim(word), &bench->rates_hz[bench->rate_count++], error) < 0)
      return -EINVAL;
  }
  return 0;
}

static int parse_option(struct invocation *invocation, int option, struct error *error) {
  struct bench *bench = &invocation->bench;
  uint64_t number;
  switch (option) {
  case SUITE_NAME:
    return choose_suite(invocation, optarg, error);
  case 'r':
    if (text_to_u64(optarg, LIMIT_BENCH_ROUNDS, &number) < 0 || !number)
      return ERROR(error, -EINVAL, "'%s' is not a number of rounds from 1 to %d", optarg,
                   LIMIT_BENCH_ROUNDS);
    bench->rounds = (unsigned)number;
    return 0;
  case 'F':
    return rates_parse(bench, optarg, error);
  case OPTION_DURATION:
    if (duration_parse(optarg, &number, error) < 0)
      return -EINVAL;
    bench->seconds = (double)number / 1e9;
    return bench->seconds >= 0.01 && bench->seconds <= LIMIT_BENCH_DURATION_S
               ? 0
               : ERROR(error, -EINVAL, "--duration goes from 10ms to %ds", LIMIT_BENCH_DURATION_S);
  case OPTION_AGAINST:
    bench->other_agent = optarg;
    return access(optarg, X_OK) == 0 ? 0 : ERROR(error, -EINVAL, "cannot run %s: %m", optarg);
  case 'o':
    return add_output(invocation, optarg, error);
  case OPTION_JSON:
  case OPTION_MARKDOWN:
    invocation->print = option == OPTION_JSON ? bench_write_json : bench_write_markdown;
    return 0;
  default:
    return OPTION_NOT_TAKEN;
  }
}

static int list_suites(void) {
  const struct bench_suite *suite;
  for (size_t i = 0; (suite = bench_suite_at(i)); i++)
    printf("%-9s %s\n", suite->name, suite->summary);
  return EXIT_SUCCESS;
}

static int parse_options(struct invocation *invocation, int argc, char **argv) {
  static const struct option known[] = {
      {"rounds", required_argument, NULL, 'r'},
      {"freq", required_argument, NULL, 'F'},
      {"duration", required_argument, NULL, OPTION_DURATION},
      {"output", required_argument, NULL, 'o'},
      {"plot", required_argument, NULL, 'o'},
      {"json", no_argument, NULL, OPTION_JSON},
      {"markdown", no_argument, NULL, OPTION_MARKDOWN},
      {"list", no_argument, NULL, OPTION_LIST},
      {"work", required_argument, NULL, OPTION_WORK},
      {"against", required_argument, NULL, OPTION_AGAINST},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  struct bench *bench = &invocation->bench;
  struct error error;
  for (int option; (option = getopt_long(argc, argv, "-:hr:F:o:", known, NULL)) != -1;) {
    uint64_t units;
    if (option == OPTION_LIST)
      return list_suites();
    if (option == OPTION_WORK)
      return text_to_u64(optarg, UINT64_MAX, &units) < 0
                 ? command_usage_error("'%s' is not a whole number", optarg)
                 : bench_work(units);
    int result = parse_option(invocation, option, &error);
    if (result)
      return command_option_not_taken(result, &error, option, argv);
  }
  bench->command = optind < argc ? argv + optind : NULL;
  if (!invocation->chosen)
    invocation->chosen = 1;
  if (bench->command && !(invocation->chosen & 1))
    return command_usage_error("only the sampling suite takes a COMMAND");
  if (!bench->rate_count)
    rates_parse(bench, "99,999,9999", &error);
  return KEEP_GOING;
}

// A suite that fails costs only its own tables.
static int run_suites(struct invocation *invocation) {
  struct bench *bench = &invocation->bench;
  bench->prints_text = !invocation->print;
  int status = EXIT_SUCCESS;
  const struct bench_suite *suite;
  for (size_t i = 0; (suite = bench_suite_at(i)) && !bench->interrupts->signal; i++) {
    struct error error;
    if (invocation->chosen >> i & 1 && bench_run_suite(bench, suite, &error) < 0)
      status = command_fail("%s: %s", suite->name, error.message);
  }
  AUTO_BUFFER struct buffer text = {0};
  if (invocation->print)
    invocation->print(&bench->results, &text);
  fputs(buffer_text(&text), stdout);
  return text.failed ? command_fail("out of memory") : status;
}

static int run(const struct global_options *global, int argc, char **argv) {
  CLEANUP(invocation_free) struct invocation invocation = {.bench = {.rounds = 3, .seconds = 1}};
  invocation.outputs = calloc((size_t)argc, sizeof *invocation.outputs);
  if (!invocation.outputs)
    return command_fail("out of memory");
  int status = parse_options(&invocation, argc, argv);
  if (status != KEEP_GOING)
    return status;
  if (global->address)
    return command_usage_error("bench measures the machine that it runs on, and starts its own "
                               "agents; drop -H and $SONDE_HOST");
  struct error error;
  for (size_t i = 0; i < invocation.output_count; i++)
    if (output_file_open(invocation.outputs[i].path, &invocation.outputs[i].file, &error) < 0)
      return command_fail("%s", error.message);
  if (bench_open(&invocation.bench, &error) < 0)
    return command_fail("%s", error.message);

  status = run_suites(&invocation);
  for (size_t i = 0; i < invocation.output_count; i++) {
    const struct destination *output = &invocation.outputs[i];
    AUTO_BUFFER struct buffer contents = {0};
    output->write(&invocation.bench.results, &contents);
    if (contents.failed)
      status = command_fail("out of memory");
    else if (output_file_commit(output->file, contents.data, contents.size, &error) < 0)
      status = command_fail("%s", error.message);
    else
      log_info("wrote %s", output->path);
  }
  return status;
}

const struct command bench_command = {
    .name = "bench",
    .summary = "measure what profiling costs on this machine",
    .help = "Usage: sonde bench [OPTIONS] [SUITE]... [-- COMMAND...]\n"
            "\n"
            "Runs each case several times, interleaved, and prints medians with their spread.\n"
            "With no SUITE, it compares the cost of sampling with perf's, in about a minute for\n"
            "each rate. `all` runs every suite but soak. Use a quiet machine.\n"
            "\n"
            "      --list           show the suites\n"
            "  -r, --rounds N       runs of each case (default: 3)\n"
            "      --duration TIME  of one run; some cases take ten times this (default: 1)\n"
            "  -F, --freq HZ,...    the sampling suite's rates (default: 99,999,9999)\n"
            "      --against SONDED another build of the agent, for the sample suite\n"
            "      --json           print JSON, with the value of every round\n"
            "      --markdown       print Markdown\n"
            "  -o, --output FILE    also write a plot (.svg), or .json, .md or .txt; may be\n"
            "                       repeated\n"
            "  -- COMMAND...        the sampling suite's workload, which is run many times\n"
            "                       (default: sqlite3 on a heavy query, or a built-in program)\n",
    .run = run,
};
