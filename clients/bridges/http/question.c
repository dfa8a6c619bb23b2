#include "bridges/http/question.h"

#include "base/text.h"
#include <microhttpd.h>

struct client *question_connect(const struct question *question, struct reply *reply) {
  struct client *client = NULL;
  struct error error;
  if (client_connect(question->address, question->token_file, &client, &error) < 0)
    reply_say(reply, MHD_HTTP_SERVICE_UNAVAILABLE, "%s", error.message);
  return client;
}

const sonde_Recorder *recorders_choose(const struct recorders *recorders, const char *id) {
  for (size_t i = 0; i < recorders->count; i++)
    if ((!id[0] && recorders->count == 1) ||
        strcmp(recorders->all[i].settings.id, id[0] ? id : "default") == 0)
      return &recorders->all[i];
  return NULL;
}

int agent_status_fetch(struct client *client, sonde_AgentStatus *status, struct error *error) {
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_GET_STATUS,
                             .reply_type = sonde_AgentStatus_fields,
                             .reply = status};
  *status = (sonde_AgentStatus){0};
  int result = client_call(client, &call);
  *error = call.error;
  text_make_printable(status->host);
  text_make_printable(status->kernel);
  return result;
}

void answer_health(const struct question *question, struct reply *reply) {
  AUTO_CLIENT struct client *client = question_connect(question, reply);
  if (client)
    reply_say(reply, MHD_HTTP_OK, "ok");
}
