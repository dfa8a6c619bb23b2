// What the commands that ask the agent a question and list its answer have in common.
#pragma once

#include "cli/command.h"
#include "formats/json_builder.h"
#include "lib/client.h"

// Returns the exit status. `json` is NULL for text; otherwise its root is the handler's to set.
typedef int query_handler(struct client *client, struct json_builder *json);
// For a command that has something to say even when there is no agent.
typedef int query_failure_handler(const struct error *error, struct json_builder *json);

// Parses --json, connects, runs the handler and prints the JSON. `unreachable` may be NULL.
int query_run(const struct global_options *global, int argc, char **argv, query_handler *handle,
              query_failure_handler *unreachable);
// The same, and with a `pid`, parses -p into it.
int query_run_about(const struct global_options *global, int argc, char **argv, uint32_t *pid,
                    query_handler *handle, query_failure_handler *unreachable);
// Makes the name that an agent gave fit to show.
const char *query_reactor(char *name);
// Returns the exit status.
int query_print_json(struct json_builder *json);
