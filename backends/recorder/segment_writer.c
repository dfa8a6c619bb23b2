#include "backends/recorder/segment_writer.h"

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

int segment_writer_init(struct segment_writer *writer, const struct sonde_host *host,
                        const sonde_StoredRecorder *settings, struct store_summary stored) {
  writer->settings = &settings->settings;
  // By the clock, so that a folder that is put in the place of this one has none of these numbers.
  history_init(&writer->history,
               MAX(stored.next_sequence, clock_read_ns(CLOCK_REALTIME) / NS_PER_S + 1));
  int result = module_cache_init(&writer->cache, host);
  return result < 0 ? result
                    : archive_init(&writer->archive, host, &writer->history, settings, stored);
}

void segment_writer_free(struct segment_writer *writer) {
  archive_free(&writer->archive);
  module_cache_free(&writer->cache);
  history_free(&writer->history);
}

uint64_t segment_writer_usable_bytes(uint64_t memory_budget_bytes) {
  return memory_budget_bytes - MIN(memory_budget_bytes, AGENT_BYTES);
}

static uint64_t clock_offset_ns(void) {
  return clock_read_ns(CLOCK_REALTIME) - clock_now_ns();
}

static int segment_writer_append(struct segment_writer *writer, const struct buffer *bytes) {
  writer->appended_bytes += bytes->size;
  return history_append(&writer->history, bytes->data, bytes->size,
                        clock_now_ns() + writer->clock_offset_ns);
}

static int append_message(struct segment_writer *writer, sonde_ProfileRecord record,
                          const pb_msgdesc_t *type, const void *message) {
  AUTO_BUFFER struct buffer bytes = {0};
  record_append_message(&bytes, record, type, message);
  return bytes.failed ? -ENOMEM : segment_writer_append(writer, &bytes);
}

// Without its first record a segment is of no use, so it is ended, and the next take tries again.
static void begin_segment(struct segment_writer *writer) {
  writer->segment_ns = writer->accounted_ns;
  if (history_begin_segment(&writer->history, writer->segment_ns + writer->clock_offset_ns) < 0 ||
      append_message(writer, sonde_ProfileRecord_PROFILE_RECORD_STARTED,
                     sonde_ProfileStarted_fields, &writer->started) < 0)
    history_end_segment(&writer->history);
}

static void append_accounts(struct segment_writer *writer) {
  uint64_t complete_ns = profile_stream_complete_ns(writer->stream);
  sonde_ProfileInterval interval = {complete_ns + writer->clock_offset_ns, true};
  sonde_ProfileTotals *totals = &interval.totals;
  profile_stream_take_totals(writer->stream, totals);
  totals->duration_ns = complete_ns - writer->accounted_ns;
  writer->accounted_ns = complete_ns;
  writer->samples += totals->delivered;
  writer->lost += totals->seen - totals->delivered;
  writer->truncated += tallies_sum(totals->truncated, totals->truncated_count);
  writer->cpu_ns += totals->agent_cpu_ns;
  append_message(writer, sonde_ProfileRecord_PROFILE_RECORD_INTERVAL, sonde_ProfileInterval_fields,
                 &interval);
}

static void tidy_cache(struct segment_writer *writer) {
  const struct segment *oldest = history_oldest(&writer->history);
  uint64_t next = writer->history.next_sequence;
  writer->tidied_ns = clock_now_ns();
  // With no capture, everything is out of use.
  module_cache_tidy(&writer->cache, oldest ? oldest->sequence : next,
                    writer->stream ? next - 1 : next + 1);
}

bool segment_writer_evict(struct segment_writer *writer) {
  if (!history_drop_oldest(&writer->history))
    return false;
  writer->evicted_segments++;
  tidy_cache(writer);
  return true;
}

static void segment_writer_trim(struct segment_writer *writer) {
  const struct segment *newest = history_newest(&writer->history);
  while (newest && history_oldest(&writer->history) != newest &&
         history_oldest(&writer->history)->last_unix_ns + writer->settings->keep_ns <
             newest->last_unix_ns)
    history_drop_oldest(&writer->history);
  // The names that only a segment needed go in a later turn, and may then have made room enough.
  // Among ever new programs it is those that fill the memory.
  const struct module_cache *cache = &writer->cache;
  if (module_cache_is_idle(cache) && (writer->history.bytes + cache->bytes > writer->most_bytes ||
                                      cache->idle_bytes > writer->most_bytes / 2))
    segment_writer_evict(writer);
  while (writer->history.bytes + cache->bytes - cache->idle_bytes > writer->most_bytes &&
         segment_writer_evict(writer))
    continue;
}

void segment_writer_open(struct segment_writer *writer, struct profile_stream *stream,
                         const sonde_ProfileStarted *started, uint64_t ring_bytes) {
  uint64_t usable_bytes = segment_writer_usable_bytes(writer->settings->memory_budget_bytes);
  writer->most_bytes = usable_bytes - MIN(usable_bytes, ring_bytes);
  // Freed segments leave holes in the heap.
  writer->most_bytes -= writer->most_bytes / LEAST_SEGMENTS;
  writer->cache.most_copied_bytes = writer->most_bytes / 4 * 3;
  writer->stream = stream;
  writer->started = *started;
  writer->started.notice[0] = 0;
  writer->ring_bytes = ring_bytes;
  writer->clock_offset_ns = clock_offset_ns();
  writer->accounted_ns =
      MIN(started->start_unix_ns - writer->clock_offset_ns, profile_stream_complete_ns(stream));
  begin_segment(writer);
  // Storing the kernel's names is costly, and belongs with the start and not with some later
  // sample.
  struct module *kernel = store_is_open() && started->kernel_frames ? module_for_kernel() : NULL;
  if (kernel) {
    sonde_Module description;
    module_describe(kernel, &description);
    segment_writer_announce(writer, kernel, &description);
  }
  module_unref(kernel);
}

int segment_writer_announce(struct segment_writer *writer, struct module *module,
                            sonde_Module *description) {
  const struct segment *open = history_open_segment(&writer->history);
  return module_cache_add(&writer->cache, module, description,
                          open ? open->sequence : writer->history.next_sequence);
}

static bool segment_is_over(const struct segment_writer *writer, uint64_t offset_ns) {
  const struct segment *open = history_open_segment(&writer->history);
  uint64_t most_bytes =
      MIN(MIN(writer->most_bytes, store_most_bytes() / 2) / LEAST_SEGMENTS, LIMIT_SEGMENT_BYTES);
  uint64_t most_ns = MIN(writer->settings->keep_ns / LEAST_SEGMENTS, LIMIT_SEGMENT_S * NS_PER_S);
  return !open || open->size >= MAX(most_bytes, LEAST_SEGMENT_BYTES) ||
         clock_now_ns() - writer->segment_ns >= MAX(most_ns, NS_PER_S) ||
         llabs((long long)(offset_ns - writer->clock_offset_ns)) >
             CLOCK_JUMP_MS * (long long)NS_PER_MS;
}

void segment_writer_take(struct segment_writer *writer, struct buffer *backlog) {
  bool has_failed = segment_writer_append(writer, backlog) < 0;
  if (has_failed)
    profile_stream_warn(writer->stream, "history_bytes_dropped", backlog->size);
  buffer_consume(backlog, backlog->size);
  uint64_t offset_ns = clock_offset_ns();
  bool is_over = has_failed || segment_is_over(writer, offset_ns);
  if (is_over || writer->is_awaited ||
      profile_stream_complete_ns(writer->stream) - writer->accounted_ns >=
          ACCOUNT_INTERVAL_MS * NS_PER_MS)
    append_accounts(writer);
  writer->is_awaited = false;
  if (is_over) {
    writer->clock_offset_ns = offset_ns;
    writer->started.start_unix_ns = profile_stream_restart(writer->stream) + offset_ns;
    begin_segment(writer);
  }
  segment_writer_trim(writer);
  if (is_over || clock_now_ns() - writer->tidied_ns >= TIDY_INTERVAL_MS * NS_PER_MS)
    tidy_cache(writer);
  archive_advance(&writer->archive);
}

void segment_writer_close(struct segment_writer *writer) {
  if (!writer->stream)
    return;
  append_accounts(writer);
  history_end_segment(&writer->history);
  writer->stream = NULL;
  writer->ring_bytes = 0;
  tidy_cache(writer);
  archive_advance(&writer->archive);
}

uint64_t segment_writer_complete_unix_ns(const struct segment_writer *writer) {
  return writer->stream ? writer->accounted_ns + writer->clock_offset_ns : UINT64_MAX;
}

void segment_writer_describe(const struct segment_writer *writer, sonde_Recorder *description) {
  const struct store_summary *stored = &writer->archive.summary;
  const struct segment *oldest = history_oldest(&writer->history),
                       *newest = history_newest(&writer->history);
  uint64_t newest_ns = newest ? newest->last_unix_ns : stored->newest_unix_ns;
  uint64_t oldest_ns = MIN(oldest ? oldest->first_unix_ns : UINT64_MAX,
                           stored->oldest_unix_ns ? stored->oldest_unix_ns : UINT64_MAX);
  description->newest_unix_ns = newest_ns;
  description->oldest_unix_ns =
      MIN(MAX(oldest_ns, newest_ns - MIN(newest_ns, writer->settings->keep_ns)), newest_ns);
  description->memory_bytes = writer->history.bytes + writer->cache.bytes + writer->ring_bytes;
  description->stored_bytes = stored->bytes;
  TEXT_COPY(description->storage_problem, archive_problem(&writer->archive));
  description->storage_failures = writer->archive.failures;
  description->samples = writer->samples;
  description->lost = writer->lost;
  description->truncated = writer->truncated;
  description->cpu_ns = writer->cpu_ns;
  description->history_bytes = writer->appended_bytes;
  description->evicted_segments = writer->evicted_segments;
}
