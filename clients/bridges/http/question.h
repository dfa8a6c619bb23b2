// What a request asks of the agent, and the functions that answer it. Each of those makes a
// connection of its own and blocks, so it runs in a job.
#pragma once

#include "bridges/http/reply.h"
#include "bridges/http/scope.h"
#include "capture/capture.h"
#include "proto/agent.pb.h"
#include "proto/recorder.pb.h"

struct reply_format {
  const char *name;
  enum content content;
  int (*write)(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error);
};

struct question {
  const char *address, *token_file; // the agent's
  struct symbol_options symbols;
  struct scope_bound bound;
  const struct reply_format *format;
  bool is_kept;                 // for the page
  sonde_ProfileRequest capture; // with no target unless the request names one
  enum capture_mode mode;
  sonde_RecorderDump window;
};

typedef void answerer(const struct question *question, struct reply *reply);

answerer answer_profile, answer_history, answer_overview, answer_health, answer_metrics;

// NULL, with a refusal in `reply`, if the agent cannot be reached.
struct client *question_connect(const struct question *question, struct reply *reply);
// The one that the agent would take for this id, which may be "". NULL if there is none.
const sonde_Recorder *recorders_choose(const struct recorders *recorders, const char *id);
int agent_status_fetch(struct client *client, sonde_AgentStatus *status, struct error *error);
