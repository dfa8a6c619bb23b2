// What the page lists, as JSON: the machine, its processes and its recorders. CPU use is the
// difference between two of these.
#include "base/clock.h"
#include "bridges/http/question.h"
#include "formats/json_builder.h"
#include "lib/processes.h"
#include "recorder/recorders.h"
#include <microhttpd.h>

struct process_list {
  struct json_builder *json;
  json_object *rows;
};

static int add_process(void *context, const sonde_Process *process) {
  struct process_list *list = context;
  json_object *row = json_add(list->json, list->rows, NULL, json_object_new_object());
  json_add_number(list->json, row, "pid", process->pid);
  json_add_text(list->json, row, "comm", process->comm);
  json_add_text(list->json, row, "command", process->command);
  json_add_number(list->json, row, "cpu_ns", process->cpu_ns);
  json_add_number(list->json, row, "rss_bytes", process->rss_bytes);
  return 0;
}

static int add_processes(struct client *client, struct json_builder *json, struct error *error) {
  struct process_list list = {json,
                              json_add(json, json->root, "processes", json_object_new_array())};
  return processes_list(client, add_process, &list, error);
}

// An agent that has no recorders, or does not let us see them, still has processes to show.
static void add_recorders(struct client *client, struct json_builder *json) {
  CLEANUP(recorders_free) struct recorders recorders = {0};
  struct error ignored;
  recorders_list(client, &recorders, &ignored);
  json_object *rows = json_add(json, json->root, "recorders", json_object_new_array());
  for (size_t i = 0; i < recorders.count; i++) {
    const sonde_Recorder *recorder = &recorders.all[i];
    json_object *row = json_add(json, rows, NULL, json_object_new_object());
    json_add_text(json, row, "id", recorder->settings.id);
    json_add(json, row, "recording",
             json_object_new_boolean(recorder->state == sonde_RecorderState_RECORDER_RECORDING));
  }
}

void answer_overview(const struct question *question, struct reply *reply) {
  AUTO_CLIENT struct client *client = question_connect(question, reply);
  if (!client)
    return;
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  sonde_AgentStatus status;
  struct error error;
  int result = agent_status_fetch(client, &status, &error);
  json_add_text(&json, json.root, "host", status.host);
  json_add_text(&json, json.root, "kernel", status.kernel);
  json_add_number(&json, json.root, "clock_ns", clock_now_ns());
  if (result < 0 || (result = add_processes(client, &json, &error)) < 0) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return;
  }
  add_recorders(client, &json);
  const char *text = json_builder_text(&json, JSON_C_TO_STRING_PLAIN);
  reply->head = (struct reply_head){MHD_HTTP_OK, CONTENT_JSON};
  buffer_append_text(&reply->body, text ? text : "");
  reply->body.failed |= !text;
}
