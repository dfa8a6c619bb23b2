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
  return query_run_about(global, argc, argv, NULL, handle, unreachable);
}

int query_run_about(const struct global_options *global, int argc, char **argv, uint32_t *pid,
                    query_handler *handle, query_failure_handler *unreachable) {
  static const struct option known[] = {{"pid", required_argument, NULL, 'p'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};
  AUTO_JSON_BUILDER struct json_builder builder = {0};
  struct json_builder *json = NULL;
  for (int option;
       (option = getopt_long(argc, argv, pid ? ":hp:" : ":h", known + !pid, NULL)) != -1;) {
    uint64_t number;
    if (option == 'j')
      json = &builder;
    else if (option != 'p' || !pid)
      return command_other_option(option, argv);
    else if (text_to_u64(optarg, INT32_MAX, &number) == 0 && number)
      *pid = (uint32_t)number;
    else
      return command_usage_error("'%s' is not a process id", optarg);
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
