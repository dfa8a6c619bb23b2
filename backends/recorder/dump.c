#include "backends/recorder/dump.h"

#include "backends/recorder/recorder.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <errno.h>

// Limit: dumps at once. Past it: refused.
#define LIMIT_RECORDER_DUMPS 16U

enum {
  PIECE_BYTES = 32 * KIB,
  SYNC_POLL_MS = 2,
  // A sample that is being written while a pass begins is read in the next, and so can lie in a
  // segment that began after it.
  SLACK_MS = 100,
  // A wait is written when it ends, or else some seconds into each later segment.
  WALL_SLACK_S = LIMIT_SEGMENT_S + 10,
};

struct dump {
  const struct sonde_host *host;
  struct sonde_call *call;
  struct sonde_job *job;
  enum {
    DUMP_SYNCING, // until the recorder has every sample of the window, and their names
    DUMP_CHOOSING,
    DUMP_FETCHING,
    DUMP_SENDING,
    DUMP_ENDING,
  } state;
  char id[pb_membersize(sonde_RecorderDump, id)];
  uint64_t from_unix_ns, to_unix_ns, deadline_ns, synced_ns;
  uint64_t needed_unix_ns;       // the history must be complete up to here
  uint64_t last_segment_unix_ns; // later ones have nothing of the window
  uint64_t sequence;             // the next that may be sent
  bool is_past_disk;
  // The one being sent is either of these.
  struct segment *segment;
  int fd;
  uint64_t offset, size;
  struct buffer queue;
  sonde_RecorderDumped outcome;
};

static unsigned dump_count;

static void dump_free(struct dump *dump) {
  store_forget(dump);
  dump->host->job_free(dump->job);
  segment_unref(dump->segment);
  fd_close(&dump->fd);
  buffer_free(&dump->queue);
  free(dump);
  dump_count--;
}

static void dump_wake(void *context) {
  struct dump *dump = context;
  dump->host->job_at(dump->job, 0);
}

static void dump_cancelled(void *context) {
  struct dump *dump = context;
  dump->host->fail(dump->call, -ECANCELED, "the dump was cancelled");
  dump_free(dump);
}

static void begin_segment(struct dump *dump, uint64_t sequence, uint64_t size) {
  record_append(&dump->queue, sonde_RecorderRecord_RECORDER_RECORD_SEGMENT, NULL, 0);
  dump->sequence = sequence + 1;
  dump->offset = 0;
  dump->size = size;
  dump->state = DUMP_SENDING;
}

static void give_up_on_disk(struct dump *dump, const char *sentence) {
  store_forget(dump);
  if (sentence)
    TEXT_COPY(dump->outcome.problem, sentence);
  dump->is_past_disk = true;
  dump->state = DUMP_CHOOSING;
}

static struct recorder *dump_recorder(const struct dump *dump) {
  struct error ignored;
  return recorders_find(dump->id, &ignored);
}

static void fetched(void *context, struct store_answer *answer) {
  struct dump *dump = context;
  const struct store_reply *reply = &answer->reply;
  const struct recorder *recorder = dump_recorder(dump);
  const struct segment *oldest = recorder ? history_oldest(&recorder->writer.history) : NULL;
  dump_wake(dump);
  if (reply->result < 0 || answer->fd < 0 || (oldest && reply->sequence >= oldest->sequence)) {
    give_up_on_disk(dump,
                    reply->result < 0 && reply->result != -ENOENT ? reply->error.message : NULL);
    return;
  }
  if (reply->error.message[0])
    TEXT_COPY(dump->outcome.problem, reply->error.message);
  dump->outcome.damaged_segments += reply->is_damaged;
  dump->outcome.damaged_bytes += reply->damaged_bytes;
  dump->fd = fd_take(&answer->fd);
  begin_segment(dump, reply->sequence, reply->size);
}

static void fetch(struct dump *dump) {
  struct store_request request = {STORE_READ, .sequence = dump->sequence,
                                  .first_unix_ns = dump->from_unix_ns,
                                  .last_unix_ns = dump->last_segment_unix_ns};
  TEXT_COPY(request.id, dump->id);
  dump->state = DUMP_FETCHING;
  dump->deadline_ns = clock_now_ns() +
                      (store_wait_ms() < LIMIT_STORE_WAIT_MS ? LIMIT_STORE_WAIT_MS * NS_PER_MS : 0);
  if (store_ask(&request, NULL, 0, -1, fetched, dump) < 0)
    give_up_on_disk(dump, "too much is waiting for the disk");
}

// The history moves on meanwhile, so each segment is looked for afresh. One that was ended in the
// middle of a pass has samples from after the start of the next.
static void choose(struct dump *dump, const struct history *history) {
  const struct segment *oldest = history_oldest(history);
  if (store_is_open() && !dump->is_past_disk &&
      (!oldest || (oldest->sequence > dump->sequence &&
                   MAX(oldest->first_unix_ns, history->dropped_unix_ns) > dump->from_unix_ns))) {
    fetch(dump);
    return;
  }
  struct segment *segment = history_find(history, dump->sequence);
  while (segment && (segment->last_unix_ns < dump->from_unix_ns ||
                     segment->first_unix_ns > dump->last_segment_unix_ns))
    segment = history_after(history, segment);
  dump->state = DUMP_ENDING;
  if (!segment)
    return;
  dump->segment = segment_ref(segment);
  begin_segment(dump, segment->sequence, segment->size);
}

static void send_piece(struct dump *dump) {
  uint8_t piece[PIECE_BYTES];
  size_t size = (size_t)MIN(dump->size - dump->offset, sizeof piece);
  if (size && !dump->segment && file_read_at(dump->fd, piece, size, dump->offset) < 0)
    dump->queue.failed = true;
  if (size)
    record_append(&dump->queue, sonde_RecorderRecord_RECORDER_RECORD_BYTES,
                  dump->segment ? dump->segment->data + dump->offset : piece, size);
  dump->offset += size;
  if (dump->offset < dump->size)
    return;
  segment_unref(dump->segment);
  dump->segment = NULL;
  fd_close(&dump->fd);
  dump->state = DUMP_CHOOSING;
}

// False while the last samples have yet to arrive.
static bool dump_open(struct dump *dump, struct recorder *recorder) {
  uint64_t now_ns = clock_now_ns();
  if (!dump->synced_ns &&
      (now_ns >= dump->deadline_ns || recorder_catch_up(recorder, dump->needed_unix_ns)))
    dump->synced_ns = now_ns;
  if (!dump->synced_ns || !recorder_has_kept_names(recorder, dump->synced_ns))
    return false;
  sonde_RecorderWindow window = {.has_recorder = true};
  recorder_describe(recorder, &window.recorder);
  dump->from_unix_ns =
      MIN(MAX(dump->from_unix_ns, window.recorder.oldest_unix_ns), dump->to_unix_ns);
  window.from_unix_ns = dump->from_unix_ns;
  window.to_unix_ns = dump->to_unix_ns;
  dump->host->reply(dump->call, &window);
  dump->state = DUMP_CHOOSING;
  return true;
}

static void dump_run(void *context) {
  struct dump *dump = context;
  const struct sonde_host *host = dump->host;
  struct recorder *recorder = dump_recorder(dump);
  if (recorder && dump->state == DUMP_SYNCING && !dump_open(dump, recorder)) {
    host->job_at(dump->job, clock_now_ns() + SYNC_POLL_MS * NS_PER_MS);
    return;
  }
  while (recorder && !dump->queue.failed) {
    if (!stream_flush(host, dump->call, &dump->queue))
      return;
    if (dump->state == DUMP_ENDING) {
      host->stream_end(dump->call, &dump->outcome);
      dump_free(dump);
      return;
    }
    if (host->should_yield() ||
        (dump->state == DUMP_FETCHING && clock_now_ns() < dump->deadline_ns)) {
      host->job_at(dump->job, dump->state == DUMP_FETCHING ? dump->deadline_ns : 0);
      return;
    }
    if (dump->state == DUMP_FETCHING)
      give_up_on_disk(dump, "the disk of the state folder is not answering");
    else if (dump->state == DUMP_CHOOSING)
      choose(dump, &recorder->writer.history);
    else
      send_piece(dump);
  }
  host->fail(dump->call, recorder ? -ENOMEM : -ENOENT,
             recorder ? "the agent ran out of memory" : "the recorder has been discarded");
  dump_free(dump);
}

static int dump_check(const sonde_RecorderDump *request, uint64_t now_unix_ns,
                      struct error *error) {
  if (request->last_ns && request->from_unix_ns)
    return ERROR(error, -EINVAL, "give either a window's length or its start");
  if (request->from_unix_ns >= now_unix_ns)
    return ERROR(error, -EINVAL, "the window begins in the future, by the agent's clock");
  if (request->to_unix_ns && request->from_unix_ns >= request->to_unix_ns)
    return ERROR(error, -EINVAL, "the window must begin before it ends");
  if (dump_count == LIMIT_RECORDER_DUMPS)
    return ERROR(error, -EBUSY, "the agent is already sending %u dumps, its limit",
                 LIMIT_RECORDER_DUMPS);
  return 0;
}

void dump_start(const struct sonde_host *host, struct sonde_call *call,
                const sonde_RecorderDump *request) {
  static const struct sonde_call_observer observer = {dump_cancelled, dump_wake};
  uint64_t now_unix_ns = clock_read_ns(CLOCK_REALTIME);
  struct error error;
  struct recorder *recorder = recorders_find(request->id, &error);
  int result = recorder ? dump_check(request, now_unix_ns, &error) : -ENOENT;
  struct dump *dump = result == 0 ? malloc(sizeof *dump) : NULL;
  struct sonde_job *job = dump ? host->job_new(dump_run, dump) : NULL;
  if (!job) {
    free(dump);
    host->fail(call, result ? result : -ENOMEM, "%s",
               result ? error.message : "the agent ran out of memory");
    return;
  }
  uint64_t to_ns = request->to_unix_ns ? MIN(request->to_unix_ns, now_unix_ns) : now_unix_ns;
  *dump = (struct dump){host,
                        call,
                        job,
                        .from_unix_ns = request->last_ns ? to_ns - MIN(to_ns, request->last_ns)
                                                         : request->from_unix_ns,
                        .to_unix_ns = to_ns,
                        .deadline_ns = clock_now_ns() + LIMIT_STORE_WAIT_MS * NS_PER_MS,
                        .fd = -1};
  TEXT_COPY(dump->id, recorder->stored.settings.id);
  bool is_wall_clock = recorder->stored.settings.wall_clock;
  dump->last_segment_unix_ns =
      to_ns + (is_wall_clock ? WALL_SLACK_S * NS_PER_S : SLACK_MS * NS_PER_MS);
  dump->needed_unix_ns = is_wall_clock ? MIN(dump->last_segment_unix_ns, now_unix_ns) : to_ns;
  // An ordinary read could get there first, and would not write the waits that are going on.
  recorder_catch_up(recorder, dump->needed_unix_ns);
  dump_count++;
  host->observe(call, &observer, dump);
  dump_wake(dump);
}
