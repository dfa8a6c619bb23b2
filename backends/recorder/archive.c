#include "backends/recorder/archive.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "proto/frame.h"
#include <errno.h>

enum {
  // With the time between two drains, this is what a kill of the agent can cost.
  WRITE_INTERVAL_MS = 2000,
  RETRY_MS = 2000,
};

static void archive_run(void *context) {
  archive_advance(context);
}

int archive_init(struct archive *archive, const struct sonde_host *host,
                 const struct history *history, const sonde_StoredRecorder *settings,
                 struct store_summary summary) {
  *archive = (struct archive){host,     host->job_new(archive_run, archive), history,
                              settings, .sequence = history->next_sequence,  .summary = summary};
  return archive->job ? 0 : -ENOMEM;
}

void archive_free(struct archive *archive) {
  store_forget(archive);
  if (archive->host)
    archive->host->job_free(archive->job);
}

static void archive_fail(struct archive *archive, const char *sentence) {
  if (!archive->problem.message[0])
    log_error("recorder %s keeps its history only in memory for now: %s",
              archive->settings->settings.id, sentence);
  error_format(&archive->problem, "%s", sentence);
  archive->failures++;
  archive->next_write_ns = clock_now_ns() + RETRY_MS * NS_PER_MS;
  archive->host->job_at(archive->job, archive->next_write_ns);
}

// False for a failure.
static bool archive_take(struct archive *archive, const struct store_reply *reply) {
  archive->is_asking = false;
  archive->helper_cpu_ns += reply->cpu_ns;
  if (reply->summary.next_sequence)
    archive->summary = reply->summary;
  if (reply->result < 0) {
    archive_fail(archive, reply->error.message);
    return false;
  }
  if (archive->problem.message[0])
    log_info("recorder %s is writing to the state folder again", archive->settings->settings.id);
  archive->problem.message[0] = 0;
  return true;
}

static void settings_saved(void *context, struct store_answer *answer) {
  struct archive *archive = context;
  if (archive_take(archive, &answer->reply))
    archive_advance(archive);
  else
    archive->has_new_settings = true;
}

static void appended(void *context, struct store_answer *answer) {
  struct archive *archive = context;
  bool is_missing = answer->reply.result == -ESPIPE, is_there = answer->reply.result == -EEXIST;
  if (is_missing || is_there)
    answer->reply.result = 0;
  if (!archive_take(archive, &answer->reply))
    return;
  bool is_done = is_there || (!is_missing && !archive->asked_bytes);
  archive->offset = is_done || is_missing ? 0 : archive->offset + archive->asked_bytes;
  archive->sequence += is_done;
  if (is_missing || archive->asked_bytes == STORE_PAYLOAD_BYTES)
    archive->next_write_ns = 0;
  archive_advance(archive);
}

static void archive_ask(struct archive *archive, struct store_request request, const void *payload,
                        size_t size, store_handler *handler) {
  TEXT_COPY(request.id, archive->settings->settings.id);
  archive->is_asking = store_ask(&request, payload, size, -1, handler, archive) == 0;
  if (!archive->is_asking)
    archive_fail(archive, "too much is waiting for the disk");
}

static void save_settings(struct archive *archive) {
  AUTO_BUFFER struct buffer encoded = {0};
  if (!message_append(&encoded, sonde_StoredRecorder_fields, archive->settings) || encoded.failed)
    archive_fail(archive, "the agent ran out of memory");
  else
    archive_ask(archive, (struct store_request){STORE_SAVE_SETTINGS}, encoded.data, encoded.size,
                settings_saved);
  archive->has_new_settings = !archive->is_asking;
}

void archive_advance(struct archive *archive) {
  uint64_t now_ns = clock_now_ns();
  bool is_early = now_ns < archive->next_write_ns;
  if (!store_is_open() || archive->is_asking || (is_early && archive->problem.message[0]))
    return;
  if (archive->has_new_settings) {
    save_settings(archive);
    return;
  }
  const struct segment *oldest = history_oldest(archive->history);
  if (archive->must_rewind && oldest && oldest->sequence <= archive->sequence) {
    archive->sequence = oldest->sequence;
    archive->offset = archive->next_write_ns = 0;
    is_early = false;
  }
  archive->must_rewind = false;
  const struct segment *segment = history_find(archive->history, archive->sequence);
  if (segment && segment->sequence != archive->sequence) {
    log_error("recorder %s dropped history from memory before the disk had taken it",
              archive->settings->settings.id);
    archive->failures++;
    archive->sequence = segment->sequence;
    archive->offset = 0;
  }
  if (!segment || (segment->is_open && (is_early || segment->size == archive->offset)))
    return;
  archive->asked_bytes = (size_t)MIN(segment->size - archive->offset, STORE_PAYLOAD_BYTES);
  archive->next_write_ns = segment->is_open ? now_ns + WRITE_INTERVAL_MS * NS_PER_MS : 0;
  archive_ask(archive,
              (struct store_request){STORE_APPEND, .sequence = segment->sequence, archive->offset,
                                     .first_unix_ns = segment->first_unix_ns,
                                     segment->last_unix_ns},
              segment->data + archive->offset, archive->asked_bytes, appended);
}

void archive_settings_changed(struct archive *archive) {
  archive->has_new_settings = store_is_open();
  archive_advance(archive);
}

void archive_retry(struct archive *archive) {
  archive->next_write_ns = 0;
  archive_advance(archive);
}

void archive_rewind(struct archive *archive) {
  archive->must_rewind = true;
  archive->failures++;
  archive_retry(archive);
}

bool archive_is_idle(const struct archive *archive) {
  return !archive->is_asking;
}

const char *archive_problem(const struct archive *archive) {
  return archive->is_asking && store_wait_ms() >= LIMIT_STORE_WAIT_MS
             ? "the disk of the state folder is not answering"
             : archive->problem.message;
}
