#include "latency/report.h"

#include "base/text.h"
#include "capture/quality.h"
#include "profile/amount.h"
#include "profile/stack_frames.h"
#include <inttypes.h>

enum {
  HISTOGRAMS = 4,
  BAR_COLUMNS = 40,
  TIME_COLUMNS = 10,
  SLOW_SITES = 5,
  SLOW_FRAMES = 12,
  CAVEATS_OF_A_KIND = 5,
  OCTAVES = LATENCY_BUCKETS / LATENCY_OCTAVE_BUCKETS,
};

static const struct {
  const char *key;
  unsigned thousandths;
} percentiles[] = {{"p50_ns", 500}, {"p90_ns", 900}, {"p99_ns", 990}, {"p999_ns", 999}};

struct ranking {
  const struct timing *all[LIMIT_LATENCY_FUNCTIONS];
  size_t count;
};

static int compare_timings(const void *left, const void *right) {
  const struct timing *a = *(const struct timing *const *)left;
  const struct timing *b = *(const struct timing *const *)right;
  if (a->total_ns != b->total_ns)
    return a->total_ns < b->total_ns ? 1 : -1;
  return a->begun != b->begun ? (a->begun < b->begun ? 1 : -1) : strcmp(a->name, b->name);
}

static void rank(const struct timings *timings, struct ranking *ranking) {
  ranking->count = 0;
  for (size_t i = 0; i < timings->names.count; i++)
    if (timings->all[i].is_probed)
      ranking->all[ranking->count++] = &timings->all[i];
  qsort(ranking->all, ranking->count, sizeof(const struct timing *), compare_timings);
}

static struct amount time_text(uint64_t ns) {
  return amount_in("nanoseconds", (double)ns);
}

static struct amount count_text(uint64_t count) {
  return amount_in("count", (double)count);
}

static void append_cell(struct buffer *out, const char *text) {
  int padding = TIME_COLUMNS - (int)text_count_characters(text);
  buffer_printf(out, "%*s%s ", MAX(padding, 0), "", text);
}

static void write_row(const struct timing *timing, struct buffer *out) {
  append_cell(out, count_text(timing->calls).text);
  append_cell(out, count_text(timing_lost(timing)).text);
  const uint64_t times[] = {timing->total_ns, timing_percentile_ns(timing, 500),
                            timing_percentile_ns(timing, 900), timing_percentile_ns(timing, 990),
                            timing->max_ns};
  for (size_t i = 0; i < ARRAY_SIZE(times); i++)
    append_cell(out, timing->calls ? time_text(times[i]).text : "-");
  buffer_printf(out, " %s%s\n", timing->name, timing->unprobed_ns ? " (sampled)" : "");
}

static void write_histogram(const struct timing *timing, struct buffer *out) {
  uint64_t counts[OCTAVES] = {0}, most = 1;
  size_t first = OCTAVES, last = 0;
  for (size_t i = 0; i < LATENCY_BUCKETS; i++)
    if (timing->buckets[i]) {
      last = i / LATENCY_OCTAVE_BUCKETS;
      first = MIN(first, last);
      counts[last] += timing->buckets[i];
      most = MAX(most, counts[last]);
    }
  buffer_printf(out, "\n%s\n", timing->name);
  for (size_t i = first; i <= last; i++) {
    append_cell(out, time_text(latency_bucket_start(i * LATENCY_OCTAVE_BUCKETS)).text);
    buffer_append_text(out, "to");
    append_cell(out, time_text(latency_bucket_start((i + 1) * LATENCY_OCTAVE_BUCKETS)).text);
    append_cell(out, count_text(counts[i]).text);
    size_t length =
        counts[i] ? 1 + (size_t)((double)counts[i] / (double)most * (BAR_COLUMNS - 1)) : 0;
    while (length--)
      buffer_append_byte(out, '#');
    out->size -= !counts[i] && !out->failed;
    buffer_append_byte(out, '\n');
  }
}

static void write_slow_sites(const struct latency_report *report, struct buffer *out) {
  CLEANUP(stack_frames_free) struct stack_frames frames = {0};
  const struct slow_calls *slow = &report->slow;
  if (!slow->site_count)
    buffer_printf(out, "\nNo call took %s or more.\n", time_text(report->slower_than_ns).text);
  for (size_t i = 0; i < MIN(slow->site_count, (size_t)SLOW_SITES); i++) {
    const struct slow_site *site = &slow->sites[i];
    buffer_printf(out, "\n%s slow call%s, %s in all, the longest %s:\n",
                  count_text(site->count).text, site->count == 1 ? "" : "s",
                  time_text(site->total_ns).text, time_text(site->max_ns).text);
    stack_frames_read(&frames, report->profile, site->stack);
    for (size_t j = 0; j < MIN(frames.count, (size_t)SLOW_FRAMES); j++) {
      const struct stack_frame *frame = &frames.all[j];
      buffer_printf(out, "  %s", frame->name);
      if (frame->line && frame->file[0])
        buffer_printf(out, "  %s:%u", basename(frame->file), frame->line);
      buffer_append_byte(out, '\n');
    }
    if (frames.count > SLOW_FRAMES)
      buffer_printf(out, "  and %zu more\n", frames.count - SLOW_FRAMES);
  }
  if (slow->site_count > SLOW_SITES)
    buffer_printf(out, "\nSlow calls had %zu more stacks; -o FILE writes all.\n",
                  slow->site_count - SLOW_SITES);
  out->failed |= frames.failed;
}

void latency_report_write_table(const struct latency_report *report, struct buffer *out) {
  static const char *const headings[] = {"calls", "lost", "total", "p50", "p90", "p99", "max"};
  struct ranking ranking;
  rank(report->timings, &ranking);
  if (!ranking.count)
    return;
  for (size_t i = 0; i < ARRAY_SIZE(headings); i++)
    append_cell(out, headings[i]);
  buffer_append_text(out, " function\n");
  size_t shown = 0;
  for (; shown < ranking.count && (ranking.all[shown]->begun || shown < HISTOGRAMS); shown++)
    write_row(ranking.all[shown], out);
  if (shown < ranking.count)
    buffer_printf(out, "and %zu more that had no calls\n", ranking.count - shown);
  for (size_t i = 0; i < MIN(ranking.count, (size_t)HISTOGRAMS) && ranking.all[i]->calls; i++)
    write_histogram(ranking.all[i], out);
  if (report->slower_than_ns)
    write_slow_sites(report, out);
}

static void add_function(struct json_builder *json, json_object *list,
                         const struct timing *timing) {
  json_object *function = json_add(json, list, NULL, json_object_new_object());
  json_add_text(json, function, "name", timing->name);
  json_add_number(json, function, "calls", timing->calls);
  json_add_number(json, function, "lost", timing_lost(timing));
  json_add_number(json, function, "total_ns", timing->total_ns);
  for (size_t i = 0; i < ARRAY_SIZE(percentiles); i++)
    json_add_number(json, function, percentiles[i].key,
                    timing_percentile_ns(timing, percentiles[i].thousandths));
  json_add_number(json, function, "max_ns", timing->max_ns);
  json_add_number(json, function, "probed_ns", timing->probed_ns);
  json_add_number(json, function, "unprobed_ns", timing->unprobed_ns);
  json_object *buckets = json_add(json, function, "histogram", json_object_new_array());
  for (size_t i = 0; timing->buckets && i < LATENCY_BUCKETS; i++)
    if (timing->buckets[i]) {
      json_object *bucket = json_add(json, buckets, NULL, json_object_new_object());
      json_add_number(json, bucket, "from_ns", latency_bucket_start(i));
      json_add_number(json, bucket, "to_ns", latency_bucket_start(i + 1));
      json_add_number(json, bucket, "calls", timing->buckets[i]);
    }
}

static void add_slow_calls(struct json_builder *json, const struct latency_report *report) {
  CLEANUP(stack_frames_free) struct stack_frames frames = {0};
  json_object *list = json_add(json, json->root, "slow_calls", json_object_new_array());
  for (size_t i = 0; i < MIN(report->slow.call_count, LIMIT_LATENCY_LISTED_CALLS); i++) {
    const struct slow_call *slow = &report->slow.calls[i];
    json_object *call = json_add(json, list, NULL, json_object_new_object());
    json_add_number(json, call, "start_unix_ns", slow->start_unix_ns);
    json_add_number(json, call, "duration_ns", slow->duration_ns);
    json_add_number(json, call, "tid", profile_thread(report->profile, slow->thread)->tid);
    json_add_text(json, call, "comm", profile_thread(report->profile, slow->thread)->comm);
    json_object *stack = json_add(json, call, "stack", json_object_new_array());
    stack_frames_read(&frames, report->profile, slow->stack);
    for (size_t j = frames.count; j--;)
      json_add_text(json, stack, NULL, frames.all[j].name);
  }
  json_add_number(json, json->root, "lost_stacks", report->lost_stacks);
  json->failed |= frames.failed;
}

void latency_report_write_json(const struct latency_report *report, struct buffer *out) {
  const struct timings *timings = report->timings;
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  struct ranking ranking;
  rank(timings, &ranking);
  json_add_number(&json, json.root, "version", 1);
  json_object *functions = json_add(&json, json.root, "functions", json_object_new_array());
  for (size_t i = 0; i < ranking.count; i++)
    add_function(&json, functions, ranking.all[i]);
  json_object *refused = json_add(&json, json.root, "refused", json_object_new_object());
  for (size_t i = 0; i < timings->names.count; i++)
    if (timings->all[i].refusal[0])
      json_add_text(&json, refused, timings->all[i].name, timings->all[i].refusal);
  json_add_number(&json, json.root, "duration_ns", profile_info(report->profile)->duration_ns);
  json_add_number(&json, json.root, "probe_cost_ns", timings->state.cost_ns);
  json_add_number(&json, json.root, "probed_late", timings->state.late_count);
  if (report->slower_than_ns)
    add_slow_calls(&json, report);
  statistics_write(&json, out);
}

void latency_report_write_caveats(const struct latency_report *report, struct buffer *out) {
  const struct timings *timings = report->timings;
  size_t refused = 0, sampled = 0;
  uint64_t lost = 0;
  for (const struct timing *timing = timings->all; timing < timings->all + timings->names.count;
       timing++) {
    lost += timing_lost(timing);
    if (timing->refusal[0] && ++refused <= CAVEATS_OF_A_KIND)
      buffer_printf(out, "%s%s is not timed: %s\n", timing->is_probed ? "one copy of " : "",
                    timing->name, timing->refusal);
    if (timing->unprobed_ns && timing->begun && ++sampled <= CAVEATS_OF_A_KIND)
      buffer_printf(out, "%s was probed for %.1f%% of the time, to keep the slowdown in bounds\n",
                    timing->name,
                    100.0 * (double)timing->probed_ns /
                        ((double)timing->probed_ns + (double)timing->unprobed_ns));
  }
  if (refused > CAVEATS_OF_A_KIND)
    buffer_printf(out, "%zu more are not timed; --json lists them\n", refused - CAVEATS_OF_A_KIND);
  if (sampled)
    buffer_append_text(out, "so those counts and totals are too low, their percentiles are of a "
                            "sample, and a rare slow call can be missing; --max-slowdown 100% "
                            "times every call\n");
  if (lost)
    buffer_printf(out,
                  "%s call%s began and had no time: left by an exception or a jump, or returning "
                  "where or when there was no probe\n",
                  count_text(lost).text, lost == 1 ? "" : "s");
  if (timings->state.late_count)
    buffer_printf(out,
                  "a new process or library ran before it had its probes (%" PRIu64
                  " in all), so its first calls can be missing\n",
                  timings->state.late_count);
  if (report->lost_stacks)
    buffer_printf(out, "%s slow calls are counted, but their stacks were lost\n",
                  count_text(report->lost_stacks).text);
  if (timings->state.refusal[0])
    buffer_printf(out, "%s\n", timings->state.refusal);
}
