#include "check/check.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"
#include "cli/query.h"
#include <getopt.h>
#include <stdio.h>

static const char *const verdict_names[] = {
    [VERDICT_PASS] = "pass", [VERDICT_FAIL] = "fail", [VERDICT_SKIP] = "skip"};

struct tally {
  unsigned counts[ARRAY_SIZE(verdict_names)];
  struct json_builder *json; // NULL for text
  json_object *rules;
};

static void show_verdict(void *context, const struct rule *rule, const struct trial *trial) {
  struct tally *tally = context;
  tally->counts[trial->verdict]++;
  if (tally->json) {
    json_object *row = json_add(tally->json, tally->rules, NULL, json_object_new_object());
    json_add_text(tally->json, row, "rule", rule->name);
    json_add_text(tally->json, row, "statement", rule->statement);
    json_add_text(tally->json, row, "verdict", verdict_names[trial->verdict]);
    json_add_text(tally->json, row, "detail", trial->detail.message);
    return;
  }
  printf("%s  %-22s %s", trial->verdict == VERDICT_FAIL ? "FAIL" : verdict_names[trial->verdict],
         rule->name, trial->verdict == VERDICT_SKIP ? trial->detail.message : rule->statement);
  if (trial->verdict == VERDICT_FAIL)
    printf("; but %s", trial->detail.message);
  putchar('\n');
  fflush(stdout);
}

static int check_and_show(const struct check_options *options, struct json_builder *json) {
  struct tally tally = {.json = json};
  if (json) {
    json->root = json_object_new_object();
    json_add_number(json, json->root, "seed", options->seed);
    tally.rules = json_add(json, json->root, "rules", json_object_new_array());
  }
  struct error error;
  if (check_run(options, show_verdict, &tally, &error) < 0)
    return command_fail("%s", error.message);
  const unsigned *counts = tally.counts;
  if (json) {
    json_add_number(json, json->root, "passed", counts[VERDICT_PASS]);
    json_add_number(json, json->root, "failed", counts[VERDICT_FAIL]);
    json_add_number(json, json->root, "skipped", counts[VERDICT_SKIP]);
    if (query_print_json(json))
      return EXIT_FAILURE;
  } else {
    printf("%u passed, %u failed, %u skipped; replay with --seed %u\n", counts[VERDICT_PASS],
           counts[VERDICT_FAIL], counts[VERDICT_SKIP], options->seed);
  }
  return counts[VERDICT_FAIL] ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  static const struct option known[] = {
      {"seed", required_argument, NULL, 's'}, {"rule", required_argument, NULL, 'r'},
      {"quick", no_argument, NULL, 'q'},      {"json", no_argument, NULL, 'j'},
      {"help", no_argument, NULL, 'h'},       {0},
  };
  struct check_options options = {global->address, global->token_file};
  AUTO_JSON_BUILDER struct json_builder builder = {0};
  struct json_builder *json = NULL;
  uint64_t seed = (uint32_t)hash_u64(clock_read_ns(CLOCK_REALTIME));
  for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
    if (option == 's' && text_to_u64(optarg, UINT32_MAX, &seed) < 0)
      return command_usage_error("--seed takes a number from 0 to %u, not '%s'", UINT32_MAX,
                                 optarg);
    if (option == 'r' && options.only)
      return command_usage_error("--rule can be given only once");
    if (option == 'r')
      options.only = optarg;
    else if (option == 'q')
      options.is_quick = true;
    else if (option == 'j')
      json = &builder;
    else if (option != 's')
      return command_other_option(option, argv);
  }
  options.seed = (uint32_t)seed;
  if (!check_has_rule(options.only))
    return command_usage_error("'%s' is not a rule or a group of rules", options.only);
  if (optind < argc)
    options.address = argv[optind++];
  if (optind < argc)
    return command_usage_error("unexpected argument '%s'", argv[optind]);
  struct address address;
  struct error error;
  if (options.address && address_parse(options.address, &address, &error) < 0)
    return command_usage_error("%s", error.message);
  return check_and_show(&options, json);
}

const struct command check_command = {
    .name = "check",
    .summary = "test a live agent against the rules of the protocol",
    .help =
        "Usage: sonde [--token-file FILE] check [OPTIONS] [ADDRESS]\n\n"
        "Tries each rule of the wire protocol on the agent at ADDRESS, or at -H, or on a private\n"
        "one, and prints a line for each. It calls only methods that change nothing, on at most\n"
        "two connections at a time. The exit status is 1 if a rule fails.\n\n"
        "      --seed N     make the same random choices as the run that printed N\n"
        "      --rule NAME  only this rule, such as calls.limit, or this group: hello, frames,\n"
        "                   descriptors, calls, streams, stress or session\n"
        "      --quick      skip the rule that waits 10 s for the agent's timeout\n"
        "      --json       print the verdicts as JSON\n",
    .run = run,
};
