#include "backends/recorder/tape.h"

#include "backends/recorder/store/folder.h"
#include "base/clock.h"
#include "base/text.h"
#include "proto/record.h"
#include "proto/tally.h"
#include <errno.h>

// Limit: a segment's size. Past it: the next begins.
#define LIMIT_SEGMENT_BYTES (1 * MIB)

enum {
  // The agent with no capture, and the unwinder's caches and the tables of one.
  AGENT_BYTES = 5 * MIB,
  // History is dropped by the segment, so each is a small part of the memory, the disk and the
  // time.
  LEAST_SEGMENTS = 8,
  LEAST_SEGMENT_BYTES = 16 * KIB,
  TIDY_INTERVAL_MS = 5000,
  ACCOUNT_INTERVAL_MS = 900,
  // A larger change is the clock being set, or a suspend.
  CLOCK_JUMP_MS = 100,
};

int tape_init(struct tape *tape, const struct sonde_host *host,
              const sonde_StoredRecorder *settings, struct store_summary stored) {
  tape->settings = &settings->settings;
  history_init(&tape->history, MAX(stored.next_sequence, 1U));
  int result = shelf_init(&tape->shelf, host);
  return result < 0 ? result : archive_init(&tape->archive, host, &tape->history, settings, stored);
}

void tape_free(struct tape *tape) {
  archive_free(&tape->archive);
  shelf_free(&tape->shelf);
  history_free(&tape->history);
}

uint64_t tape_usable_bytes(uint64_t memory_budget_bytes) {
  return memory_budget_bytes - MIN(memory_budget_bytes, AGENT_BYTES);
}

static uint64_t clock_offset_ns(void) {
  return clock_read_ns(CLOCK_REALTIME) - clock_now_ns();
}

static int tape_append(struct tape *tape, const struct buffer *bytes) {
  tape->appended_bytes += bytes->size;
  return history_append(&tape->history, bytes->data, bytes->size,
                        clock_now_ns() + tape->clock_offset_ns);
}

static int append_message(struct tape *tape, sonde_ProfileRecord record, const pb_msgdesc_t *type,
                          const void *message) {
  AUTO_BUFFER struct buffer bytes = {0};
  record_append_message(&bytes, record, type, message);
  return bytes.failed ? -ENOMEM : tape_append(tape, &bytes);
}

// Without its first record a segment is of no use, so it is ended, and the next take tries again.
static void begin_segment(struct tape *tape) {
  tape->segment_ns = tape->accounted_ns;
  if (history_begin_segment(&tape->history, tape->segment_ns + tape->clock_offset_ns) < 0 ||
      append_message(tape, sonde_ProfileRecord_PROFILE_RECORD_STARTED, sonde_ProfileStarted_fields,
                     &tape->started) < 0)
    history_end_segment(&tape->history);
}

static void append_accounts(struct tape *tape) {
  uint64_t complete_ns = profile_stream_complete_ns(tape->stream);
  sonde_ProfileInterval interval = {complete_ns + tape->clock_offset_ns, true};
  sonde_ProfileTotals *totals = &interval.totals;
  profile_stream_take_totals(tape->stream, totals);
  totals->duration_ns = complete_ns - tape->accounted_ns;
  tape->accounted_ns = complete_ns;
  tape->samples += totals->delivered;
  tape->lost += totals->seen - totals->delivered;
  tape->truncated += tallies_sum(totals->truncated, totals->truncated_count);
  tape->cpu_ns += totals->agent_cpu_ns;
  append_message(tape, sonde_ProfileRecord_PROFILE_RECORD_INTERVAL, sonde_ProfileInterval_fields,
                 &interval);
}

static void tidy_shelf(struct tape *tape) {
  const struct segment *oldest = history_oldest(&tape->history);
  uint64_t next = tape->history.next_sequence;
  tape->tidied_ns = clock_now_ns();
  // With no capture, everything is out of use.
  shelf_tidy(&tape->shelf, oldest ? oldest->sequence : next, tape->stream ? next - 1 : next + 1);
}

bool tape_evict(struct tape *tape) {
  if (!history_drop_oldest(&tape->history))
    return false;
  tape->evicted_segments++;
  tidy_shelf(tape);
  return true;
}

static void tape_trim(struct tape *tape) {
  const struct segment *newest = history_newest(&tape->history);
  while (newest && history_oldest(&tape->history) != newest &&
         history_oldest(&tape->history)->last_unix_ns + tape->settings->keep_ns <
             newest->last_unix_ns)
    history_drop_oldest(&tape->history);
  // The names that only a segment needed go in a later turn, and may then have made room enough.
  // Among ever new programs it is those that fill the memory.
  const struct shelf *shelf = &tape->shelf;
  if (shelf_is_idle(shelf) && (tape->history.bytes + shelf->bytes > tape->most_bytes ||
                               shelf->idle_bytes > tape->most_bytes / 2))
    tape_evict(tape);
  while (tape->history.bytes + shelf->bytes - shelf->idle_bytes > tape->most_bytes &&
         tape_evict(tape))
    continue;
}

void tape_open(struct tape *tape, struct profile_stream *stream,
               const sonde_ProfileStarted *started, uint64_t ring_bytes) {
  uint64_t usable_bytes = tape_usable_bytes(tape->settings->memory_budget_bytes);
  tape->most_bytes = usable_bytes - MIN(usable_bytes, ring_bytes);
  // Freed segments leave holes in the heap.
  tape->most_bytes -= tape->most_bytes / LEAST_SEGMENTS;
  tape->shelf.most_copied_bytes = tape->most_bytes / 4 * 3;
  tape->stream = stream;
  tape->started = *started;
  tape->started.notice[0] = 0;
  tape->ring_bytes = ring_bytes;
  tape->clock_offset_ns = clock_offset_ns();
  tape->accounted_ns =
      MIN(started->start_unix_ns - tape->clock_offset_ns, profile_stream_complete_ns(stream));
  begin_segment(tape);
  // Storing the kernel's names is costly, and belongs with the start and not with some later
  // sample.
  struct module *kernel = store_is_open() && started->kernel_frames ? module_for_kernel() : NULL;
  if (kernel) {
    sonde_Module description;
    module_describe(kernel, &description);
    tape_announce(tape, kernel, &description);
  }
  module_unref(kernel);
}

int tape_announce(struct tape *tape, struct module *module, sonde_Module *description) {
  const struct segment *open = history_open_segment(&tape->history);
  return shelf_add(&tape->shelf, module, description,
                   open ? open->sequence : tape->history.next_sequence);
}

static bool segment_is_over(const struct tape *tape, uint64_t offset_ns) {
  const struct segment *open = history_open_segment(&tape->history);
  uint64_t most_bytes =
      MIN(MIN(tape->most_bytes, store_most_bytes() / 2) / LEAST_SEGMENTS, LIMIT_SEGMENT_BYTES);
  uint64_t most_ns = MIN(tape->settings->keep_ns / LEAST_SEGMENTS, LIMIT_SEGMENT_S * NS_PER_S);
  return !open || open->size >= MAX(most_bytes, LEAST_SEGMENT_BYTES) ||
         clock_now_ns() - tape->segment_ns >= MAX(most_ns, NS_PER_S) ||
         llabs((long long)(offset_ns - tape->clock_offset_ns)) >
             CLOCK_JUMP_MS * (long long)NS_PER_MS;
}

void tape_take(struct tape *tape, struct buffer *backlog) {
  bool has_failed = tape_append(tape, backlog) < 0;
  if (has_failed)
    profile_stream_trouble(tape->stream, "history_bytes_dropped", backlog->size);
  buffer_consume(backlog, backlog->size);
  uint64_t offset_ns = clock_offset_ns();
  bool is_over = has_failed || segment_is_over(tape, offset_ns);
  if (is_over || tape->is_awaited ||
      profile_stream_complete_ns(tape->stream) - tape->accounted_ns >=
          ACCOUNT_INTERVAL_MS * NS_PER_MS)
    append_accounts(tape);
  tape->is_awaited = false;
  if (is_over) {
    tape->clock_offset_ns = offset_ns;
    tape->started.start_unix_ns = profile_stream_restart(tape->stream) + offset_ns;
    begin_segment(tape);
  }
  tape_trim(tape);
  if (is_over || clock_now_ns() - tape->tidied_ns >= TIDY_INTERVAL_MS * NS_PER_MS)
    tidy_shelf(tape);
  archive_advance(&tape->archive);
}

void tape_close(struct tape *tape) {
  if (!tape->stream)
    return;
  append_accounts(tape);
  history_end_segment(&tape->history);
  tape->stream = NULL;
  tape->ring_bytes = 0;
  tidy_shelf(tape);
  archive_advance(&tape->archive);
}

uint64_t tape_complete_unix_ns(const struct tape *tape) {
  return tape->stream ? tape->accounted_ns + tape->clock_offset_ns : UINT64_MAX;
}

void tape_describe(const struct tape *tape, sonde_Recorder *description) {
  const struct store_summary *stored = &tape->archive.summary;
  const struct segment *oldest = history_oldest(&tape->history),
                       *newest = history_newest(&tape->history);
  uint64_t newest_ns = newest ? newest->last_unix_ns : stored->newest_unix_ns;
  uint64_t oldest_ns = MIN(oldest ? oldest->first_unix_ns : UINT64_MAX,
                           stored->oldest_unix_ns ? stored->oldest_unix_ns : UINT64_MAX);
  description->newest_unix_ns = newest_ns;
  description->oldest_unix_ns =
      MIN(MAX(oldest_ns, newest_ns - MIN(newest_ns, tape->settings->keep_ns)), newest_ns);
  description->memory_bytes = tape->history.bytes + tape->shelf.bytes + tape->ring_bytes;
  description->stored_bytes = stored->bytes;
  TEXT_COPY(description->storage_problem, archive_problem(&tape->archive));
  description->storage_failures = tape->archive.failures;
  description->samples = tape->samples;
  description->lost = tape->lost;
  description->truncated = tape->truncated;
  description->cpu_ns = tape->cpu_ns;
  description->history_bytes = tape->appended_bytes;
  description->evicted_segments = tape->evicted_segments;
}
