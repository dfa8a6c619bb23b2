#include "base/buffer.h"
#include "base/quantity.h"
#include "base/text.h"
#include "cli/query.h"
#include "proto/agent.pb.h"
#include "proto/rights.h"
#include <inttypes.h>
#include <stdio.h>

// The key's ending gives the unit.
static void show_number(struct json_builder *json, const char *key, const char *label,
                        uint64_t value) {
  if (json)
    json_add_number(json, json->root, key, value);
  else if (text_ends_with(key, "_ns"))
    printf("%-20s %.3f %s\n", label, (double)value / (value < 1000000000 ? 1e6 : 1e9),
           value < 1000000000 ? "ms" : "s");
  else if (text_ends_with(key, "_ppm"))
    printf("%-20s %g%%\n", label, (double)value / PPM_PER_PERCENT);
  else if (text_ends_with(key, "_bytes"))
    printf("%-20s %.1f MiB\n", label, (double)value / MIB);
  else
    printf("%-20s %" PRIu64 "\n", label, value);
}

static void show_text(struct json_builder *json, const char *key, const char *text) {
  if (json)
    json_add_text(json, json->root, key, text);
  else
    printf("%-20s %s\n", key, text);
}

// `words` is comma-separated.
static void show_list(struct json_builder *json, const char *key, const char *words) {
  if (!json) {
    show_text(json, key, words);
    return;
  }
  json_object *list = json_add(json, json->root, key, json_object_new_array());
  for (size_t length; (length = strcspn(words, ",")); words += length + (words[length] != 0))
    json_add(json, list, NULL, json_object_new_string_len(words, (int)length));
}

static int show_status(struct client *client, struct json_builder *json) {
  sonde_AgentStatus status;
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_GET_STATUS,
                             .reply_type = sonde_AgentStatus_fields,
                             .reply = &status};
  if (client_call(client, &call) < 0)
    return command_fail("%s", call.error.message);
  text_make_printable(status.host);
  text_make_printable(status.kernel);
  const sonde_HelloReply *hello = client_hello(client);
  AUTO_BUFFER struct buffer services = {0};
  for (size_t i = 0; i < hello->services_count; i++)
    buffer_printf(&services, "%s%s", i ? "," : "", hello->services[i].name);
  char rights[RIGHTS_TEXT_BYTES];

  if (json)
    json->root = json_object_new_object();
  show_text(json, "version", hello->agent_version);
  show_number(json, "protocol", "protocol", hello->version);
  show_text(json, "host", status.host);
  show_text(json, "kernel", status.kernel);
  show_text(json, "architecture", hello->architecture);
  show_text(json, "reactor", query_reactor(status.reactor));
  show_number(json, "pid", "pid", status.pid);
  show_number(json, "uid", "uid", status.uid);
  show_list(json, "services", buffer_text(&services));
  show_list(json, "rights", rights_format(hello->rights, rights));
  show_number(json, "uptime_ns", "uptime", status.uptime_ns);
  show_number(json, "cpu_ns", "CPU time", status.cpu_ns);
  show_number(json, "rss_bytes", "memory", status.rss_bytes);
  show_number(json, "peak_rss_bytes", "peak memory", status.peak_rss_bytes);
  if (json || status.cpu_budget_ppm)
    show_number(json, "cpu_budget_ppm", "CPU budget", status.cpu_budget_ppm);
  if (json || status.memory_budget_bytes) {
    show_number(json, "memory_budget_bytes", "memory budget", status.memory_budget_bytes);
    show_number(json, "budgeted_memory_bytes", "  in use", status.memory_bytes);
    show_number(json, "memory_evictions", "  evictions", status.memory_evictions);
    show_number(json, "memory_refusals", "  refusals", status.memory_refusals);
  }
  show_number(json, "loop_turns", "loop turns", status.loop_turns);
  show_number(json, "longest_stall_ns", "longest stall", status.longest_stall_ns);
  show_number(json, "longest_wall_stall_ns", "  in wall time", status.longest_wall_stall_ns);
  show_number(json, "sessions", "sessions", status.sessions);
  show_number(json, "sessions_refused", "sessions refused", status.sessions_refused);
  show_number(json, "accept_pauses", "accept pauses", status.accept_pauses);
  show_number(json, "requests", "requests", status.requests);
  show_number(json, "requests_failed", "requests failed", status.requests_failed);
  show_number(json, "open_calls", "open calls", status.open_calls);
  show_number(json, "captures", "captures", status.captures);
  show_number(json, "modules", "modules held", status.modules);
  show_number(json, "sent_bytes", "sent", status.bytes_sent);
  show_number(json, "events_dropped", "events dropped", status.events_dropped);
  show_number(json, "log_lines_dropped", "log lines dropped", status.log_lines_dropped);
  return EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  return query_run(global, argc, argv, show_status, NULL);
}

const struct command status_command = {
    .name = "status",
    .summary = "show the agent's version, rights and counters",
    .help = "Usage: sonde [-H ADDRESS] status [--json]\n\nShows the agent's version, this "
            "session's rights, and the agent's counters.\n",
    .run = run,
};
