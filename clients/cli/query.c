#include "cli/query.h"

#include "base/text.h"
#include <getopt.h>
#include <stdio.h>

const char *query_reactor(char *name) {
  text_make_printable(name);
  return *name ? name : "io_uring";
}

int query_print_json(struct json_builder *json) {
  const char *text = json_builder_text(json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  if (!text)
    return command_fail("out of memory");
  puts(text);
  return EXIT_SUCCESS;
}

int query_run(const struct global_options *global, int argc, char **argv, query_handler *handle,
              query_failure_handler *unreachable) {
  static const struct option known[] = {
      {"json", no_argument, NULL, 'j'}, {"help", no_argument, NULL, 'h'}, {0}};
  AUTO_JSON_BUILDER struct json_builder builder = {0};
  struct json_builder *json = NULL;
  for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
    if (option != 'j')
      return command_other_option(option, argv);
    json = &builder;
  }
  if (optind < argc)
    return command_usage_error("unexpected argument '%s'", argv[optind]);

  struct client *client = NULL;
  struct error error;
  int status;
  if (client_connect(global->address, global->token_file, &client, &error) == 0)
    status = handle(client, json);
  else
    status = unreachable ? unreachable(&error, json) : command_fail("%s", error.message);
  client_close(client);
  if (!json || (status && !builder.root))
    return status;
  return query_print_json(json) ?: status;
}
