#include "base/text.h"
#include "cli/query.h"
#include "proto/agent.pb.h"
#include "sonde/backend.h"
#include <stdio.h>

static void show(struct json_builder *json, const char *service, const char *subject, bool works,
                 const char *detail) {
  if (!json) {
    printf("%-4s %s%s%s\n", works ? "yes" : "no", subject, detail[0] ? ": " : "", detail);
    return;
  }
  if (!json->root)
    json->root = json_object_new_array();
  json_object *row = json_add(json, json->root, NULL, json_object_new_object());
  json_add_text(json, row, "service", service);
  json_add_text(json, row, "subject", subject);
  json_add(json, row, "works", json_object_new_boolean(works));
  json_add_text(json, row, "detail", detail);
}

static int show_no_agent(const struct error *error, struct json_builder *json) {
  show(json, "agent", "the agent", false, error->message);
  return EXIT_FAILURE;
}

static uint32_t chosen_pid;

static void show_finding(struct json_builder *json, sonde_Finding *finding) {
  text_make_printable(finding->service);
  text_make_printable(finding->subject);
  text_make_printable(finding->detail);
  show(json, finding->service, finding->subject, finding->works, finding->detail);
}

static int show_runtime(struct client *client, struct json_builder *json) {
  sonde_Finding finding;
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_FIND_RUNTIME,
                             .request_type = sonde_RuntimeQuery_fields,
                             .request = &(sonde_RuntimeQuery){chosen_pid},
                             .reply_type = sonde_Finding_fields,
                             .reply = &finding};
  if (client_call(client, &call) < 0)
    return command_fail("%s", call.error.message);
  show_finding(json, &finding);
  return EXIT_SUCCESS;
}

static int show_findings(struct client *client, struct json_builder *json) {
  sonde_Diagnosis diagnosis;
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_DIAGNOSE,
                             .reply_type = sonde_Diagnosis_fields,
                             .reply = &diagnosis};
  if (client_call(client, &call) < 0)
    return show_no_agent(&call.error, json);
  const sonde_HelloReply *hello = client_hello(client);
  struct error about;
  error_format(&about, "version %s on %s, with %s", hello->agent_version, hello->architecture,
               query_reactor(diagnosis.reactor));
  show(json, "agent", "the agent", true, about.message);
  bool may_execute = hello->rights & SONDE_RIGHT_EXECUTE;
  show(json, "launcher", "running commands", may_execute,
       may_execute ? "" : "start the agent with --allow execute");
  for (size_t i = 0; i < diagnosis.findings_count; i++)
    show_finding(json, &diagnosis.findings[i]);
  return chosen_pid ? show_runtime(client, json) : EXIT_SUCCESS;
}

static int run(const struct global_options *global, int argc, char **argv) {
  return query_run_about(global, argc, argv, &chosen_pid, show_findings, show_no_agent);
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "say what works on the agent's machine, and how to enable the rest",
    .help =
        "Usage: sonde [-H ADDRESS] doctor [-p PID] [--json]\n\n"
        "Says what works on the agent's machine, and how to enable the rest. The exit status is\n"
        "1 if no agent can be started or reached.\n\n"
        "  -p, --pid PID  also say which language runtime sonde finds in that process\n",
    .run = run,
};
