#include "bridges/http/pusher.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "bridges/http/checkpoint.h"
#include "bridges/http/question.h"
#include "bridges/http/window.h"
#include "capture/quality.h"
#include "recorder/history.h"
#include "recorder/moment.h"
#include "recorder/recorders.h"
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <sys/random.h>

// Limit: the pause between attempts. Past it: it stops doubling.
#define LIMIT_PUSH_BACKOFF_MS 60000U
// Limit: a server's `Retry-After`. Past it: it is shortened to this.
#define LIMIT_PUSH_RETRY_AFTER_S 600U
// Limit: failures in a row, with `--once`. Past it: the command fails.
#define LIMIT_PUSH_ONCE_ATTEMPTS 4U

enum {
  // No server's burst is below this, so a smaller part that is throttled only has to wait.
  LEAST_BURST_BYTES = 16 * KIB,
  // After this many requests in a row have been taken, the limits are tried afresh.
  RELEARN_REQUESTS = 256,
  // A part that may have been stored is halved only after so many refusals for its rate.
  DOUBTFUL_THROTTLES = 3,
  FIRST_BACKOFF_MS = 500,
  SETTLE_MS = 100, // after a window's end, for its last samples to reach the agent
};

enum step {
  STEP_GO_ON,
  STEP_RETRY, // after a pause; `error` says why
  STEP_FATAL, // `error` says why
};

struct pusher {
  const struct pusher_options *options;
  struct ingest *ingest;
  const struct interrupts *interrupts;
  struct checkpoint checkpoint;
  sonde_Recorder recorder; // as last seen
  sonde_AgentStatus agent;
  struct window window;
  struct part part; // of it, in `request`
  struct part_limits limits;
  struct pyroscope_profile request;
  uint32_t doubtful_rows;        // of the next part, if it was sent before and may have been stored
  unsigned successes, throttles; // in a row
  bool has_delivered, has_lost_part;
  uint64_t end_s;      // where to stop
  uint64_t stagger_ns; // so that a fleet does not send all at once
  uint64_t retry_after_s;
  unsigned failures; // in a row
  uint64_t sent, empty, dropped, retries;
  struct buffer warned; // the gist of the last window's warnings
  struct error error;
};

static uint64_t now_s(void) {
  return clock_read_ns(CLOCK_REALTIME) / NS_PER_S;
}

static uint64_t random_below(uint64_t limit) {
  uint64_t value = 0;
  return limit && getrandom(&value, sizeof value, GRND_NONBLOCK) > 0 ? value % limit : 0;
}

// Returns false if a signal came first.
static bool pause_until(const struct pusher *pusher, clockid_t clock, uint64_t until_ns) {
  for (uint64_t now_ns; !pusher->interrupts->signal && (now_ns = clock_read_ns(clock)) < until_ns;)
    poll(&(struct pollfd){pusher->interrupts->fd, POLLIN}, 1,
         (int)MIN((until_ns - now_ns) / NS_PER_MS + 1, LIMIT_PUSH_BACKOFF_MS));
  return !pusher->interrupts->signal;
}

static uint64_t window_start_s(const struct pusher *pusher, uint64_t within_s) {
  return within_s - within_s % pusher->options->interval_s;
}

static uint64_t window_end_s(const struct pusher *pusher) {
  if (pusher->checkpoint.at.until_s > pusher->checkpoint.at.next_s)
    return pusher->checkpoint.at.until_s;
  return MIN(window_start_s(pusher, pusher->checkpoint.at.next_s) + pusher->options->interval_s,
             pusher->end_s);
}

// Windows that end by this time are too old to send.
static uint64_t horizon_s(const struct pusher *pusher) {
  uint64_t time_s = now_s();
  return window_start_s(pusher, time_s - MIN(pusher->options->catch_up_s, time_s));
}

static enum step note(struct pusher *pusher, struct progress at) {
  return checkpoint_store(&pusher->checkpoint, at, &pusher->error) < 0 ? STEP_FATAL : STEP_GO_ON;
}

static enum step settle_until(struct pusher *pusher, uint64_t until_s) {
  window_close(&pusher->window);
  pusher->has_lost_part = false;
  pusher->doubtful_rows = 0;
  return note(pusher, (struct progress){until_s});
}

static enum step drop_until(struct pusher *pusher, uint64_t until_s, const char *reason) {
  uint64_t from_s = pusher->checkpoint.at.next_s, interval_s = pusher->options->interval_s;
  uint64_t count = (until_s + interval_s - 1) / interval_s - from_s / interval_s;
  pusher->dropped += count;
  log_error("dropped %" PRIu64 " window%s, from %s to %s (%" PRIu64 " so far): %s", count,
            count == 1 ? "" : "s", moment_format(from_s * NS_PER_S).text,
            moment_format(until_s * NS_PER_S).text, pusher->dropped, reason);
  return settle_until(pusher, until_s);
}

// Once found, it stays the same one whatever others are started.
static int find_recorder(struct pusher *pusher, struct client *client) {
  CLEANUP(recorders_free) struct recorders recorders = {0};
  int result = recorders_list(client, &recorders, &pusher->error);
  if (result < 0)
    return result;
  const char *id =
      pusher->recorder.settings.id[0] ? pusher->recorder.settings.id : pusher->options->recorder_id;
  const sonde_Recorder *chosen = recorders_choose(&recorders, id);
  if (chosen) {
    pusher->recorder = *chosen;
    return 0;
  }
  if (id[0])
    return ERROR(&pusher->error, -ENOENT, "the agent has no recorder called '%s'", id);
  return ERROR(&pusher->error, -ENOENT, "%s",
               recorders.count
                   ? "the agent has several recorders; choose one with --id"
                   : "the agent has no recorder; start one with: sonde recorder start TARGET");
}

// A connection for each window, as the agent holds the files behind its names until that closes.
static struct client *visit_agent(struct pusher *pusher) {
  struct client *client = NULL;
  if (client_connect(pusher->options->address, pusher->options->token_file, &client,
                     &pusher->error) < 0)
    return NULL;
  client_give_up_on(client, &pusher->interrupts->signal);
  if (agent_status_fetch(client, &pusher->agent, &pusher->error) == 0 &&
      find_recorder(pusher, client) == 0)
    return client;
  client_close(client);
  return NULL;
}

// The labels are no part of it: changing one must not send the history again.
static void describe_identity(const struct pusher *pusher, struct buffer *out) {
  const char *address = pusher->options->address, *tenant = pusher->options->tenant;
  AUTO_FREE char *path = strncasecmp(address, "unix:", strlen("unix:")) == 0
                             ? realpath(address + strlen("unix:"), NULL)
                             : NULL;
  buffer_printf(out, "%s\n%s\n%s/ingest\n%s", path ? path : address, pusher->recorder.settings.id,
                ingest_url(pusher->ingest), tenant ? tenant : "");
}

static enum step begin(struct pusher *pusher) {
  AUTO_CLIENT struct client *client = visit_agent(pusher);
  AUTO_BUFFER struct buffer identity = {0};
  if (!client)
    return STEP_RETRY;
  describe_identity(pusher, &identity);
  struct checkpoint *checkpoint = &pusher->checkpoint;
  if (identity.failed)
    return ERROR(&pusher->error, STEP_RETRY, "out of memory");
  if (checkpoint_open(checkpoint, pusher->options->state_folder, buffer_text(&identity),
                      &pusher->error) < 0)
    return STEP_FATAL;
  pusher->failures = 0;
  enum step step = STEP_GO_ON;
  uint64_t oldest_s = pusher->recorder.oldest_unix_ns / NS_PER_S;
  if (!checkpoint->at.next_s)
    step = settle_until(pusher, MAX(oldest_s ? oldest_s : now_s(), horizon_s(pusher)));
  log_info("pushing the recorder '%s' to %s, from %s on; progress is kept in %s",
           pusher->recorder.settings.id, ingest_url(pusher->ingest),
           moment_format(checkpoint->at.next_s * NS_PER_S).text, checkpoint->path);
  return step;
}

// Not again for window after window, when only their times and counts differ.
static void log_warnings(struct pusher *pusher, const struct buffer *warnings) {
  AUTO_BUFFER struct buffer gist = {0};
  for (size_t i = 0; i < warnings->size; i++)
    if (!isdigit(warnings->data[i]))
      buffer_append_byte(&gist, warnings->data[i]);
  if (strcmp(buffer_text(&gist), buffer_text(&pusher->warned)) != 0)
    sentences_log(warnings);
  buffer_clear(&pusher->warned);
  buffer_append_text(&pusher->warned, buffer_text(&gist));
}

// Leaves the next window held, or moves past what has nothing to send.
static enum step fetch(struct pusher *pusher) {
  AUTO_CLIENT struct client *client = visit_agent(pusher);
  if (!client)
    return STEP_RETRY;
  struct pyroscope_profile *window = &pusher->request;
  window->from_s = pusher->checkpoint.at.next_s;
  window->until_s = window_end_s(pusher);
  uint64_t oldest_s = MIN(pusher->recorder.oldest_unix_ns / NS_PER_S, pusher->end_s);
  if (oldest_s >= window->until_s)
    return drop_until(pusher, MAX(window_start_s(pusher, oldest_s), window->until_s),
                      "not in the recorder's history");

  struct history_request request = {
      {.from_unix_ns = window->from_s * NS_PER_S, .to_unix_ns = window->until_s * NS_PER_S},
      pusher->options->symbols,
      PROFILE_TIMES_EXACT};
  TEXT_COPY(request.window.id, pusher->recorder.settings.id);
  CLEANUP(history_free) struct history history = {0};
  if (history_fetch(client, &request, &history, &pusher->error) < 0)
    return STEP_RETRY;
  if (history.window.to_unix_ns < request.window.to_unix_ns)
    return ERROR(&pusher->error, STEP_RETRY, "the agent's clock is behind this machine's");
  log_warnings(pusher, &history.warnings);
  if (!profile_failed(history.profile) && !profile_total(history.profile)) {
    pusher->empty++;
    pusher->failures = 0;
    return settle_until(pusher, window->until_s);
  }
  if (window_open(&pusher->window, &history.profile) < 0)
    return ERROR(&pusher->error, STEP_RETRY, "out of memory");
  window->is_wall = strcmp(profile_info(pusher->window.profile)->time_name, "wall") == 0;
  struct progress *at = &pusher->checkpoint.at;
  uint32_t count = pusher->window.count;
  if (at->until_s)
    pusher->doubtful_rows = at->rows ? (uint32_t)(at->sending_rows - at->settled_rows) : count;
  // A history loses its oldest samples first, so what is left to send is counted from the end.
  if (at->rows)
    at->settled_rows = count - MIN(at->rows - at->settled_rows, count);
  return STEP_GO_ON;
}

// Of the held window, with `sending` rows on their way.
static struct progress progress_with(const struct pusher *pusher, uint64_t settled,
                                     uint64_t sending) {
  const struct pyroscope_profile *window = &pusher->request;
  uint64_t rows = pusher->window.count;
  if (sending == rows)
    return (struct progress){window->from_s, window->until_s};
  return (struct progress){window->from_s, window->until_s, rows, settled, settled + sending};
}

static enum step settle_part(struct pusher *pusher) {
  uint64_t settled = pusher->checkpoint.at.settled_rows + pusher->part.rows;
  uint64_t until_s = pusher->request.until_s;
  pusher->failures = pusher->doubtful_rows = 0;
  if (settled < pusher->window.count)
    return note(pusher, progress_with(pusher, settled, 0));
  if (pusher->has_lost_part)
    return drop_until(pusher, until_s, "the server refused a part of it");
  pusher->sent++;
  return settle_until(pusher, until_s);
}

static enum step accept_part(struct pusher *pusher) {
  if (pusher->failures)
    log_info("sending works again");
  pusher->has_delivered = true;
  if (++pusher->successes % RELEARN_REQUESTS == 0)
    pusher->limits.rows = UINT32_MAX;
  return settle_part(pusher);
}

static enum step give_up_part(struct pusher *pusher, const char *reason) {
  pusher->failures = 0;
  if (pusher->part.rows == pusher->window.count)
    return drop_until(pusher, pusher->request.until_s, reason);
  log_error("dropped %" PRIu64 " samples of the window from %s: %s", pusher->part.samples,
            moment_format(pusher->request.from_s * NS_PER_S).text, reason);
  pusher->has_lost_part = true;
  return settle_part(pusher);
}

// False if nothing about the next request can be made easier to take.
static bool lower_limits(struct pusher *pusher, enum push_outcome outcome) {
  const struct part *part = &pusher->part;
  if (outcome == PUSH_TOO_MANY_SERIES && !pusher->limits.has_few_series) {
    log_error("the server has as many series as it allows, so from now on samples are sent without "
              "their comm, cgroup, container_id and unit");
    return pusher->limits.has_few_series = true;
  }
  bool may_exceed_burst = outcome == PUSH_THROTTLED && part->bytes > LEAST_BURST_BYTES &&
                          (!pusher->doubtful_rows || pusher->throttles >= DOUBTFUL_THROTTLES);
  if (part->rows == 1 || (outcome != PUSH_TOO_LARGE && !may_exceed_burst))
    return false;
  pusher->limits.rows = part->rows / 2;
  pusher->doubtful_rows = 0;
  return true;
}

// What was not acknowledged may have been stored, and is sent again. Pyroscope keeps one profile of
// a series for each timestamp, so the repeat must hold just what the first attempt did.
static enum step deliver(struct pusher *pusher) {
  struct progress at = pusher->checkpoint.at;
  struct part_limits limits = pusher->limits;
  if ((limits.is_exact = pusher->doubtful_rows))
    limits.rows = pusher->doubtful_rows;
  if (window_write_part(&pusher->window, (uint32_t)at.settled_rows, &limits, &pusher->request.pprof,
                        &pusher->part, &pusher->error) < 0)
    return STEP_RETRY;
  if (note(pusher, progress_with(pusher, at.settled_rows, pusher->part.rows)) == STEP_FATAL)
    return STEP_FATAL;
  struct ingest_result result = ingest_send(pusher->ingest, &pusher->request, pusher->interrupts);
  pusher->throttles = result.outcome == PUSH_THROTTLED ? pusher->throttles + 1 : 0;
  if (result.outcome == PUSH_FAILED)
    pusher->doubtful_rows = pusher->part.rows;
  if (result.outcome == PUSH_ACCEPTED)
    return accept_part(pusher);
  pusher->successes = 0;
  bool is_easier = lower_limits(pusher, result.outcome);
  if (result.outcome == PUSH_REJECTED || (result.outcome == PUSH_TOO_LARGE && !is_easier))
    return give_up_part(pusher, result.error.message);
  if (result.outcome == PUSH_TOO_LARGE)
    return STEP_GO_ON;
  pusher->failures = is_easier ? 0 : pusher->failures;
  pusher->error = result.error;
  pusher->retry_after_s = MIN(result.retry_after_s, LIMIT_PUSH_RETRY_AFTER_S);
  // What has never worked is the user's to mend. What has may be a proxy being replaced.
  return result.outcome == PUSH_MISDIRECTED && !pusher->has_delivered ? STEP_FATAL : STEP_RETRY;
}

static enum step advance(struct pusher *pusher) {
  if (pusher->checkpoint.fd < 0)
    return begin(pusher);
  uint64_t until_s = window_end_s(pusher), too_old_s = MIN(horizon_s(pusher), pusher->end_s);
  if (until_s <= too_old_s)
    return drop_until(pusher, too_old_s, "older than --catch-up");
  if (pusher->window.profile)
    return deliver(pusher);
  uint64_t due_ns = until_s * NS_PER_S + SETTLE_MS * NS_PER_MS + pusher->stagger_ns;
  return pause_until(pusher, CLOCK_REALTIME, due_ns) ? fetch(pusher) : STEP_GO_ON;
}

static enum step back_off(struct pusher *pusher) {
  if (pusher->interrupts->signal)
    return STEP_GO_ON;
  if (++pusher->failures >= LIMIT_PUSH_ONCE_ATTEMPTS && pusher->options->is_once)
    return STEP_FATAL;
  uint64_t ceiling_ms =
      MIN((uint64_t)FIRST_BACKOFF_MS << MIN(pusher->failures - 1, 16U), LIMIT_PUSH_BACKOFF_MS);
  uint64_t wait_ms = MAX(ceiling_ms - random_below(ceiling_ms / 2), pusher->retry_after_s * 1000);
  pusher->retry_after_s = 0;
  pusher->retries++;
  log_error("%s; trying again in %.1f s", pusher->error.message, (double)wait_ms / 1000);
  pause_until(pusher, CLOCK_MONOTONIC, clock_now_ns() + wait_ms * NS_PER_MS);
  return STEP_GO_ON;
}

bool pusher_run(const struct pusher_options *options, struct ingest *ingest) {
  struct pusher pusher = {
      options,
      ingest,
      interrupts_catch(),
      .checkpoint.fd = -1,
      .end_s = options->is_once ? now_s() + 1 : UINT64_MAX,
      .stagger_ns =
          options->is_once
              ? 0
              : random_below(MIN(options->interval_s - 1, options->catch_up_s / 2) * NS_PER_S)};
  pusher.limits.rows = UINT32_MAX;
  pusher.request = (struct pyroscope_profile){.host = pusher.agent.host,
                                              .recorder = pusher.recorder.settings.id};
  enum step step = STEP_GO_ON;
  while (step == STEP_GO_ON && !pusher.interrupts->signal &&
         pusher.checkpoint.at.next_s < pusher.end_s)
    if ((step = advance(&pusher)) == STEP_RETRY)
      step = back_off(&pusher);
  if (step == STEP_FATAL)
    log_error("%s", pusher.error.message);
  log_info("windows: %" PRIu64 " sent, %" PRIu64 " empty, %" PRIu64 " dropped; retries: %" PRIu64,
           pusher.sent, pusher.empty, pusher.dropped, pusher.retries);
  window_close(&pusher.window);
  buffer_free(&pusher.request.pprof);
  buffer_free(&pusher.warned);
  checkpoint_close(&pusher.checkpoint);
  bool is_whole = !pusher.dropped && pusher.checkpoint.at.next_s >= pusher.end_s;
  return step != STEP_FATAL && (!options->is_once || is_whole);
}
