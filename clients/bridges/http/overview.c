// What the page lists, as JSON: the machine, its processes and its recorders. CPU use is the
// difference between two of these.
#include "base/clock.h"
#include "bridges/http/question.h"
#include "formats/json_builder.h"
#include <microhttpd.h>

static void add_processes(const struct scope *scope, struct json_builder *json) {
  json_object *rows = json_add(json, json->root, "processes", json_object_new_array());
  for (size_t i = 0; i < scope->count; i++) {
    const sonde_Process *process = &scope->processes[i];
    json_object *row = json_add(json, rows, NULL, json_object_new_object());
    json_add_number(json, row, "pid", process->pid);
    json_add_number(json, row, "parent_pid", process->parent_pid);
    json_add_text(json, row, "comm", process->comm);
    json_add_text(json, row, "command", process->command);
    json_add_text(json, row, "cgroup", process->cgroup);
    json_add_number(json, row, "age_ns", process->age_ns);
    json_add_number(json, row, "cpu_ns", process->cpu_ns);
    json_add_number(json, row, "children_cpu_ns", process->children_cpu_ns);
    json_add_number(json, row, "rss_bytes", process->rss_bytes);
  }
}

// An agent that has no recorders, or does not let us see them, still has processes to show.
static void add_recorders(const struct question *question, struct client *client,
                          struct json_builder *json) {
  CLEANUP(recorders_free) struct recorders recorders = {0};
  struct error ignored;
  scope_list_recorders(&question->bound, client, &recorders, &ignored);
  json_object *rows = json_add(json, json->root, "recorders", json_object_new_array());
  for (size_t i = 0; i < recorders.count; i++) {
    const sonde_Recorder *recorder = &recorders.all[i];
    json_object *row = json_add(json, rows, NULL, json_object_new_object());
    json_add_text(json, row, "id", recorder->settings.id);
    json_add(json, row, "recording",
             json_object_new_boolean(recorder->state == sonde_RecorderState_RECORDER_RECORDING));
    json_add_number(json, row, "oldest_unix_ns", recorder->oldest_unix_ns);
    json_add_number(json, row, "newest_unix_ns", recorder->newest_unix_ns);
  }
}

void answer_overview(const struct question *question, struct reply *reply) {
  AUTO_CLIENT struct client *client = question_connect(question, reply);
  if (!client)
    return;
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  AUTO_SCOPE struct scope scope = {0};
  sonde_AgentStatus status;
  struct error error;
  int result = agent_status_fetch(client, &status, &error);
  json_add_text(&json, json.root, "host", status.host);
  json_add_text(&json, json.root, "kernel", status.kernel);
  json_add_number(&json, json.root, "clock_ns", clock_now_ns());
  if (result < 0 || (result = scope_load(&scope, &question->bound, client, &error)) < 0) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return;
  }
  add_processes(&scope, &json);
  add_recorders(question, client, &json);
  const char *text = json_builder_text(&json, JSON_C_TO_STRING_PLAIN);
  reply->head = (struct reply_head){MHD_HTTP_OK, CONTENT_JSON};
  buffer_append_text(&reply->body, text ? text : "");
  reply->body.failed |= !text;
}
