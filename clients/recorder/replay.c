#include "recorder/replay.h"

#include "base/clock.h"
#include "base/text.h"
#include "proto/record.h"
#include "proto/recorder.pb.h"
#include "proto/tally.h"
#include <errno.h>

enum {
  SHORTEST_GAP_MS = 100
};

void replay_free(struct replay *replay) {
  buffer_free(&replay->pending);
}

static int read_started(struct replay *replay, struct cursor payload) {
  sonde_ProfileStarted started;
  if (!record_decode(payload, sonde_ProfileStarted_fields, &started) || !started.period_ns)
    return -EPROTO;
  replay->recording->decoder.time_ns = started.start_unix_ns;
  if (!replay->started.period_ns || started.period_ns <= replay->started.period_ns)
    replay->started = started;
  return 0;
}

static void add_tallies(sonde_Tally *sums, pb_size_t *used, const sonde_Tally *more, size_t count) {
  for (size_t i = 0; i < count; i++)
    tally_add(sums, used, more[i].reason, more[i].count);
}

static void cover_from(struct replay *replay, uint64_t unix_ns) {
  uint64_t from_ns = MAX(replay->covered_to_unix_ns, replay->recording->from_ns);
  if (unix_ns > from_ns + SHORTEST_GAP_MS * NS_PER_MS && replay->gap_count++ < REPLAY_GAPS_KEPT)
    replay->gaps[replay->gap_count - 1] = (struct replay_gap){from_ns, unix_ns};
}

static int read_interval(struct replay *replay, struct cursor payload) {
  sonde_ProfileInterval interval;
  if (!record_decode(payload, sonde_ProfileInterval_fields, &interval))
    return -EPROTO;
  const sonde_ProfileTotals *more = &interval.totals;
  uint64_t from_ns = MAX(interval.end_unix_ns - MIN(interval.end_unix_ns, more->duration_ns),
                         replay->recording->from_ns);
  uint64_t to_ns = MIN(interval.end_unix_ns, replay->recording->to_ns);
  if (from_ns >= to_ns)
    return 0;
  cover_from(replay, from_ns);
  replay->covered_ns += to_ns - from_ns;
  replay->covered_to_unix_ns = MAX(replay->covered_to_unix_ns, to_ns);
  sonde_ProfileTotals *totals = &replay->totals;
  add_tallies(totals->lost, &totals->lost_count, more->lost, more->lost_count);
  add_tallies(totals->truncated, &totals->truncated_count, more->truncated, more->truncated_count);
  add_tallies(totals->troubles, &totals->troubles_count, more->troubles, more->troubles_count);
  totals->agent_cpu_ns += more->agent_cpu_ns;
  totals->account_cpu_ns += more->account_cpu_ns;
  totals->account_kernel_ns += more->account_kernel_ns;
  totals->sampled_cpu_ns += more->sampled_cpu_ns;
  totals->slowed_ns += MIN(more->slowed_ns, to_ns - from_ns);
  if (more->lowest_hz && (!totals->lowest_hz || more->lowest_hz < totals->lowest_hz))
    totals->lowest_hz = more->lowest_hz;
  return 0;
}

static int read_inner(void *context, uint64_t type, struct cursor payload) {
  return type == sonde_ProfileRecord_PROFILE_RECORD_STARTED    ? read_started(context, payload)
         : type == sonde_ProfileRecord_PROFILE_RECORD_INTERVAL ? read_interval(context, payload)
                                                               : 0;
}

static int read_outer(void *context, uint64_t type, struct cursor payload) {
  struct replay *replay = context;
  struct recording *recording = replay->recording;
  if (type == sonde_RecorderRecord_RECORDER_RECORD_SEGMENT) {
    profile_decoder_begin_stream(&recording->decoder);
    recording->decoder.is_history = true;
    recording->decoder.read_other = read_inner;
    recording->decoder.other_context = replay;
    replay->is_in_segment = true;
  }
  if (type != sonde_RecorderRecord_RECORDER_RECORD_BYTES || !replay->is_in_segment)
    return 0;
  int result = recording_feed(recording, payload.at, cursor_left(&payload));
  if (result != -EPROTO)
    return result;
  replay->malformed_segments++;
  replay->is_in_segment = false;
  return 0;
}

int replay_feed(struct replay *replay, const uint8_t *bytes, size_t size) {
  return record_feed(&replay->pending, bytes, size, read_outer, replay);
}

void replay_finish(struct replay *replay) {
  struct recording *recording = replay->recording;
  cover_from(replay, recording->to_ns);
  sonde_ProfileTotals *totals = &replay->totals;
  totals->seen = totals->delivered = recording->sample_count;
  for (size_t i = 0; i < totals->lost_count; i++)
    totals->seen += totals->lost[i].count;
  totals->duration_ns = recording->to_ns - recording->from_ns;
  totals->target_cpu_ns = replay->started.wall_clock ? totals->sampled_cpu_ns : recording->weight;
}
