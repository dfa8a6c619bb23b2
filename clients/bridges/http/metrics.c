#include "bridges/http/metrics.h"

#include "base/clock.h"
#include "base/text.h"
#include "bridges/http/question.h"
#include "recorder/recorders.h"
#include <errno.h>
#include <inttypes.h>
#include <microhttpd.h>

// A number in a structure. A name that ends in _total is a counter, and any other a gauge.
struct metric {
  const char *name, *help;
  size_t offset, size;
  int decimals; // the field counts in this many decimal places of the metric's unit
};

#define FIELD(type, member) offsetof(type, member), sizeof(((type *)0)->member)
#define AGENT(member) FIELD(sonde_AgentStatus, member)
#define RECORDER(member) FIELD(sonde_Recorder, member)
#define SERVER(member) FIELD(struct server_counters, member)

enum {
  PPM = 6,
  NS = 9
};

static const struct metric agent_metrics[] = {
    {"uptime_seconds", "Time since the agent started.", AGENT(uptime_ns), NS},
    {"cpu_seconds_total", "CPU time that the agent has used.", AGENT(cpu_ns), NS},
    {"cpu_budget_ratio", "Its CPU budget in cores, or 0.", AGENT(cpu_budget_ppm), PPM},
    {"resident_bytes", "Its resident memory.", AGENT(rss_bytes)},
    {"peak_resident_bytes", "Its highest resident memory.", AGENT(peak_rss_bytes)},
    {"memory_bytes", "Its memory, as the budget counts it.", AGENT(memory_bytes)},
    {"memory_budget_bytes", "Its memory budget, or 0.", AGENT(memory_budget_bytes)},
    {"memory_evictions_total", "Times it dropped data for the budget.", AGENT(memory_evictions)},
    {"memory_refusals_total", "Captures refused for the budget.", AGENT(memory_refusals)},
    {"loop_turns_total", "Turns of its event loop.", AGENT(loop_turns)},
    {"longest_stall_seconds", "CPU time of the longest turn.", AGENT(longest_stall_ns), NS},
    {"sessions", "Open sessions.", AGENT(sessions)},
    {"sessions_refused_total", "Sessions refused.", AGENT(sessions_refused)},
    {"accept_pauses_total", "Times it paused accepting.", AGENT(accept_pauses)},
    {"requests_total", "Requests received.", AGENT(requests)},
    {"requests_failed_total", "Requests that failed.", AGENT(requests_failed)},
    {"open_calls", "Unfinished calls.", AGENT(open_calls)},
    {"captures", "Running captures.", AGENT(captures)},
    {"modules", "Binaries held.", AGENT(modules)},
    {"sent_bytes_total", "Bytes sent to clients.", AGENT(bytes_sent)},
    {"events_dropped_total", "Events dropped for slow clients.", AGENT(events_dropped)},
    {"log_lines_dropped_total", "Log lines dropped.", AGENT(log_lines_dropped)},
};

static const struct metric recorder_metrics[] = {
    {"rate_hertz", "The sample rate now.", RECORDER(current_hz)},
    {"wanted_rate_hertz", "The sample rate asked for.", RECORDER(settings.hz)},
    {"samples_total", "Samples taken.", RECORDER(samples)},
    {"lost_samples_total", "Samples lost.", RECORDER(lost)},
    {"truncated_samples_total", "Samples with a cut stack.", RECORDER(truncated)},
    {"cpu_seconds_total", "The agent's CPU time for it.", RECORDER(cpu_ns), NS},
    {"cpu_budget_ratio", "Its CPU budget in cores.", RECORDER(settings.cpu_budget_ppm), PPM},
    {"memory_bytes", "Its history in memory.", RECORDER(memory_bytes)},
    {"memory_budget_bytes", "Its memory budget.", RECORDER(settings.memory_budget_bytes)},
    {"evicted_segments_total", "Segments dropped early for a budget.", RECORDER(evicted_segments)},
    {"history_bytes_total", "All history ever added.", RECORDER(history_bytes)},
    {"stored_bytes", "Its history in the state folder.", RECORDER(stored_bytes)},
    {"storage_failures_total", "Failures to store history.", RECORDER(storage_failures)},
    {"keep_seconds", "For how long history is kept.", RECORDER(settings.keep_ns), NS},
    {"oldest_timestamp_seconds", "The start of its history, or 0.", RECORDER(oldest_unix_ns), NS},
    {"newest_timestamp_seconds", "The end of its history, or 0.", RECORDER(newest_unix_ns), NS},
};

static const struct metric server_metrics[] = {
    {"start_timestamp_seconds", "When the server started.", SERVER(start_unix_ns), NS},
    {"profiles", "Profiles being made or sent.", SERVER(profiles)},
    {"max_profiles", "How many there may be at once.", SERVER(max_profiles)},
    {"hang_ups_total", "Clients that left before their reply.", SERVER(hang_ups)},
    {"reply_bytes_total", "Bytes in the bodies of replies.", SERVER(sent_bytes)},
};

static void put_family(struct buffer *out, const char *group, const char *name, const char *help) {
  buffer_printf(out, "# HELP sonde_%s_%s %s\n# TYPE sonde_%s_%s %s\n", group, name, help, group,
                name, text_ends_with(name, "_total") ? "counter" : "gauge");
}

static void put_label(struct buffer *out, const char *before, const char *name, const char *value) {
  char copy[128];
  TEXT_COPY(copy, value);
  text_make_printable(copy);
  buffer_printf(out, "%s%s=\"", before, name);
  for (const char *at = copy; *at; at++)
    buffer_printf(out, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
  buffer_append_byte(out, '"');
}

static void put_value(struct buffer *out, const struct metric *metric, const void *structure) {
  const void *field = (const char *)structure + metric->offset;
  uint64_t value =
      metric->size == sizeof value ? *(const uint64_t *)field : *(const uint32_t *)field;
  uint64_t scale = metric->decimals == NS ? NS_PER_S : 1000000;
  if (metric->decimals)
    buffer_printf(out, " %" PRIu64 ".%0*" PRIu64 "\n", value / scale, metric->decimals,
                  value % scale);
  else
    buffer_printf(out, " %" PRIu64 "\n", value);
}

static void put_metrics(struct buffer *out, const char *group, const struct metric *metrics,
                        size_t count, const void *structure) {
  for (const struct metric *metric = metrics; metric < metrics + count; metric++) {
    put_family(out, group, metric->name, metric->help);
    buffer_printf(out, "sonde_%s_%s", group, metric->name);
    put_value(out, metric, structure);
  }
}

static void put_recorder_series(struct buffer *out, const char *name,
                                const sonde_Recorder *recorder) {
  buffer_printf(out, "sonde_recorder_%s", name);
  put_label(out, "{", "recorder", recorder->settings.id);
  buffer_append_byte(out, '}');
}

static void put_recorders(struct buffer *out, const struct recorders *recorders) {
  const sonde_Recorder *all = recorders->all;
  put_family(out, "recorder", "recording", "1 while it samples; 0 if it is stopped or waiting.");
  for (size_t i = 0; i < recorders->count; i++) {
    put_recorder_series(out, "recording", &all[i]);
    buffer_printf(out, " %d\n", all[i].state == sonde_RecorderState_RECORDER_RECORDING);
  }
  put_family(out, "recorder", "storage_failing", "1 while history does not reach the disk.");
  for (size_t i = 0; i < recorders->count; i++) {
    put_recorder_series(out, "storage_failing", &all[i]);
    buffer_printf(out, " %d\n", all[i].storage_problem[0] != 0);
  }
  for (size_t m = 0; m < ARRAY_SIZE(recorder_metrics); m++) {
    const struct metric *metric = &recorder_metrics[m];
    put_family(out, "recorder", metric->name, metric->help);
    for (size_t i = 0; i < recorders->count; i++) {
      put_recorder_series(out, metric->name, &all[i]);
      put_value(out, metric, &all[i]);
    }
  }
}

void answer_metrics(const struct question *question, struct reply *reply) {
  AUTO_CLIENT struct client *client = question_connect(question, reply);
  if (!client)
    return;
  sonde_AgentStatus status;
  CLEANUP(recorders_free) struct recorders recorders = {0};
  struct error error;
  int result = agent_status_fetch(client, &status, &error);
  // An agent may have no recorder service, or keep it from us.
  if (result < 0 ||
      ((result = scope_list_recorders(&question->bound, client, &recorders, &error)) < 0 &&
       result != -ENOSYS && result != -EACCES)) {
    reply_say(reply, reply_status_for(result), "%s", error.message);
    return;
  }
  struct buffer *out = &reply->body;
  reply->head.status = MHD_HTTP_OK;
  put_family(out, "agent", "info", "The agent's version and machine.");
  put_label(out, "sonde_agent_info{", "version", client_hello(client)->agent_version);
  put_label(out, ",", "host", status.host);
  put_label(out, ",", "kernel", status.kernel);
  buffer_append_text(out, "} 1\n");
  put_metrics(out, "agent", agent_metrics, ARRAY_SIZE(agent_metrics), &status);
  if (recorders.count)
    put_recorders(out, &recorders);
}

void server_counters_add_reply(struct server_counters *counters, const char *route,
                               unsigned status) {
  for (size_t i = 0; i < ARRAY_SIZE(counters->replies); i++)
    if (!counters->replies[i].route ||
        (counters->replies[i].route == route && counters->replies[i].status == status)) {
      counters->replies[i].route = route;
      counters->replies[i].status = status;
      counters->replies[i].count++;
      return;
    }
}

void metrics_finish(const struct server_counters *counters, struct reply *reply) {
  struct buffer *out = &reply->body;
  bool is_up = reply->head.status == MHD_HTTP_OK;
  if (!is_up)
    buffer_free(out);
  reply->head = (struct reply_head){MHD_HTTP_OK, CONTENT_METRICS};
  put_family(out, "agent", "up", "1 if the agent answered this scrape.");
  buffer_printf(out, "sonde_agent_up %d\n", is_up);
  put_metrics(out, "serve", server_metrics, ARRAY_SIZE(server_metrics), counters);
  put_family(out, "serve", "replies_total", "Replies, by route and status.");
  for (size_t i = 0; i < ARRAY_SIZE(counters->replies) && counters->replies[i].route; i++)
    buffer_printf(out, "sonde_serve_replies_total{route=\"%s\",code=\"%u\"} %" PRIu64 "\n",
                  counters->replies[i].route, counters->replies[i].status,
                  counters->replies[i].count);
}
