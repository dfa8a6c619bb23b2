#include "capture/quality.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "proto/tally.h"
#include "run/arguments.h"
#include <inttypes.h>

enum {
  STATS_VERSION = 1,
  PROBLEMS_SHOWN = 3,
  // The kernel's account of a process is in ticks of 10 ms, and samples are whole periods.
  LEAST_ACCOUNT_MS = 200,
  LEAST_ACCOUNT_PERIODS = 20,
};

static uint64_t capture_duration_ns(const struct capture *capture) {
  return capture->call.result == 0 ? capture_totals(capture)->duration_ns
                                   : capture->end_ns - capture->run.start_ns;
}

// For each second that the target ran, which is what the rate asked for means too. By wall clock
// it is for each second that a thread lived, which is what the samples are counted from.
static double achieved_hz(const struct capture *capture) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  if (capture->started.wall_clock)
    return (double)capture->started.hz * (double)totals->delivered / (double)MAX(totals->seen, 1U);
  uint64_t cpu_ns = totals->target_cpu_ns;
  uint64_t time_ns = cpu_ns ? cpu_ns : capture_duration_ns(capture);
  return time_ns ? (double)capture->recording.sample_count * 1e9 / (double)time_ns : 0;
}

// The share of the target's CPU time that the samples stand for; negative if too little is known.
static double coverage(const struct capture *capture) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  if (capture->mode == CAPTURE_MODE_MEMORY ||
      totals->account_cpu_ns < LEAST_ACCOUNT_MS * NS_PER_MS ||
      totals->account_cpu_ns / LEAST_ACCOUNT_PERIODS < capture->started.period_ns)
    return -1;
  return (double)totals->sampled_cpu_ns / (double)totals->account_cpu_ns;
}

static void write_coverage(const struct capture *capture, struct buffer *out) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  if (coverage(capture) < 0)
    return;
  buffer_printf(out, ", covering %.0f%% of its CPU time", 100 * coverage(capture));
  double kernel_share = (double)totals->account_kernel_ns / (double)totals->account_cpu_ns;
  if (!capture->started.kernel_frames && capture->mode != CAPTURE_MODE_INTERRUPT &&
      kernel_share >= 0.01)
    buffer_printf(out, " (%.0f%% was in the kernel)", 100 * kernel_share);
}

static const char *module_problem(const struct symbolizer *symbolizer, size_t index) {
  return symbolizer->sources[index] ? source_problem(symbolizer->sources[index]) : "out of memory";
}

static size_t problem_count(const struct symbolizer *symbolizer) {
  size_t count = 0;
  for (size_t i = 0; i < symbolizer->source_count; i++)
    count += module_problem(symbolizer, i) != NULL;
  return count;
}

static void write_reason(struct buffer *out, const sonde_Tally *tally) {
  char reason[sizeof tally->reason];
  TEXT_COPY(reason, tally->reason);
  text_make_printable(reason);
  for (char *at = reason; (at = strchr(at, '_'));)
    *at = ' ';
  buffer_printf(out, "%" PRIu64 " %s", tally->count, reason);
}

static void write_tallies(struct buffer *out, const char *what, const sonde_Tally *tallies,
                          size_t count) {
  buffer_printf(out, ", %" PRIu64 " %s", tallies_sum(tallies, count), what);
  for (size_t i = 0; i < count; i++) {
    buffer_append_text(out, i ? ", " : " (");
    write_reason(out, &tallies[i]);
  }
  buffer_append_text(out, count ? ")" : "");
}

void quality_write_accounts(const struct quality *quality, struct buffer *out) {
  const struct capture *capture = quality->capture;
  const sonde_ProfileTotals *totals = capture_totals(capture);
  bool is_memory = capture->mode == CAPTURE_MODE_MEMORY;
  if (is_memory) {
    heap_estimate_describe(&capture->estimate, out);
    buffer_append_text(out, "; ");
  }
  buffer_printf(out, "%" PRIu64 " sample%s in %.1f s", capture->recording.sample_count,
                capture->recording.sample_count == 1 ? "" : "s",
                (double)capture_duration_ns(capture) / 1e9);
  if (!is_memory)
    buffer_printf(out, " at %.0f Hz", achieved_hz(capture));
  write_tallies(out, "lost", totals->lost, totals->lost_count);
  write_tallies(out, "truncated", totals->truncated, totals->truncated_count);
  write_coverage(capture, out);
  buffer_printf(out, ", %.1f%% of frames unnamed",
                100.0 * (double)quality->symbols.unnamed_frames /
                    (double)MAX(quality->symbols.frames, 1U));
  if (quality->symbols.folded_samples)
    buffer_printf(out, ", %.1f%% under " PROFILE_RARE_NAME " to bound memory",
                  100.0 * (double)quality->symbols.folded_samples /
                      (double)capture->recording.weighted_count);
  size_t problems = problem_count(&capture->symbolizer);
  if (problems)
    buffer_printf(out, ", %zu unreadable module%s", problems, problems == 1 ? "" : "s");
  for (size_t i = 0; i < totals->troubles_count; i++) {
    buffer_append_text(out, ", ");
    write_reason(out, &totals->troubles[i]);
  }
  if (totals->slowed_ns)
    buffer_printf(out, "; held back for %.1f s to keep the CPU budget",
                  (double)totals->slowed_ns / 1e9);
  if (totals->slowed_ns && totals->lowest_hz)
    buffer_printf(out,
                  ", with the rate lowered to %u Hz at the least and samples weighted to match",
                  totals->lowest_hz);
}

static void quality_write_line(const struct quality *quality, struct buffer *out) {
  const struct capture *capture = quality->capture;
  const sonde_ProfileTotals *totals = capture_totals(capture);
  quality_write_accounts(quality, out);
  buffer_printf(out, "; agent: %.1f ms CPU, %.1f MiB peak memory, %.1f ms longest stall",
                (double)totals->agent_cpu_ns / 1e6, (double)totals->agent_peak_rss_bytes / MIB,
                (double)totals->longest_stall_ns / 1e6);
  if (totals->longest_wall_stall_ns)
    buffer_printf(out, ", %.1f ms longest wall-clock stall",
                  (double)totals->longest_wall_stall_ns / 1e6);
  if (capture->call.result < 0)
    buffer_append_text(out, "; cut short, so later losses are unknown");
}

static void add_tallies(struct json_builder *json, const char *total_key, const char *key,
                        const sonde_Tally *tallies, size_t count) {
  if (total_key)
    json_add_number(json, json->root, total_key, tallies_sum(tallies, count));
  json_object *reasons = json_add(json, json->root, key, json_object_new_object());
  for (size_t i = 0; i < count; i++) {
    sonde_Tally tally = tallies[i];
    text_make_printable(tally.reason);
    json_add_number(json, reasons, tally.reason, tally.count);
  }
}

static void add_problems(struct json_builder *json, const struct symbolizer *symbolizer) {
  json_object *modules = json_add(json, json->root, "unreadable_modules", json_object_new_array());
  for (size_t i = 0; i < symbolizer->source_count; i++)
    if (module_problem(symbolizer, i)) {
      json_object *module = json_add(json, modules, NULL, json_object_new_object());
      json_add_text(json, module, "path", symbolizer->decoder->modules[i].path);
      json_add_text(json, module, "problem", module_problem(symbolizer, i));
    }
}

void quality_add_json(const struct quality *quality, struct json_builder *json) {
  const struct capture *capture = quality->capture;
  sonde_ProfileTotals totals = *capture_totals(capture);
  text_make_printable(totals.end_reason);
  uint64_t samples = capture->recording.sample_count;
  json_add_number(json, json->root, "version", STATS_VERSION);
  json_add_text(json, json->root, "mode", capture_mode_name(capture->mode));
  json_add_text(json, json->root, "source", capture->started.source);
  json_add_text(json, json->root, "source_reason", capture->started.source_reason);
  json_add_text(json, json->root, "event", capture->started.event);
  json_add_text(json, json->root, "end_reason",
                capture->call.result < 0 ? "failure" : totals.end_reason);
  json_add_number(json, json->root, "duration_ns", capture_duration_ns(capture));
  json_add_number(json, json->root, "target_cpu_ns", totals.target_cpu_ns);
  json_add_number(json, json->root, "account_cpu_ns", totals.account_cpu_ns);
  json_add_number(json, json->root, "account_kernel_ns", totals.account_kernel_ns);
  json_add_number(json, json->root, "sampled_cpu_ns", totals.sampled_cpu_ns);
  if (coverage(capture) >= 0)
    json_add(json, json->root, "coverage", json_object_new_double(coverage(capture)));
  json_add_number(json, json->root, "requested_hz", capture->started.hz);
  json_add_number(json, json->root, "achieved_hz", (uint64_t)MIN(achieved_hz(capture) + 0.5, 1e18));
  json_add_number(json, json->root, "seen",
                  capture->call.result < 0 ? samples + tallies_sum(totals.lost, totals.lost_count)
                                           : totals.seen);
  json_add_number(json, json->root, "samples", samples);
  json_add_number(json, json->root, "weighted_samples", capture->recording.weighted_count);
  json_add_number(json, json->root, "events",
                  capture->started.weight_is_time ? 0 : capture->recording.weight);
  json_add_number(json, json->root, "slowed_ns", totals.slowed_ns);
  json_add_number(json, json->root, "lowest_hz",
                  totals.lowest_hz ? totals.lowest_hz : capture->started.hz);
  add_tallies(json, "lost", "lost_by_reason", totals.lost, totals.lost_count);
  add_tallies(json, "truncated", "truncated_by_reason", totals.truncated, totals.truncated_count);
  add_tallies(json, NULL, "troubles", totals.troubles, totals.troubles_count);
  json_add_number(json, json->root, "frames", quality->symbols.frames);
  json_add_number(json, json->root, "unnamed_frames", quality->symbols.unnamed_frames);
  json_add_number(json, json->root, "folded_samples", quality->symbols.folded_samples);
  add_problems(json, &capture->symbolizer);
  json_add(json, json->root, "kernel_frames",
           json_object_new_boolean(capture->started.kernel_frames));
  json_add_number(json, json->root, "stream_bytes", capture->stream_bytes);
  json_add_number(json, json->root, "wire_bytes", client_bytes_received(capture->run.client));
  json_add_number(json, json->root, "agent_cpu_ns", totals.agent_cpu_ns);
  json_add_number(json, json->root, "agent_peak_rss_bytes", totals.agent_peak_rss_bytes);
  json_add_number(json, json->root, "longest_stall_ns", totals.longest_stall_ns);
  json_add_number(json, json->root, "longest_wall_stall_ns", totals.longest_wall_stall_ns);
  if (capture->mode == CAPTURE_MODE_MEMORY)
    heap_estimate_add_json(&capture->estimate, json);
}

void statistics_write(struct json_builder *json, struct buffer *out) {
  const char *text = json_builder_text(json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  out->failed |= !text;
  buffer_printf(out, "%s\n", text ? text : "");
}

void quality_write_json(const struct quality *quality, struct buffer *out) {
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  quality_add_json(quality, &json);
  statistics_write(&json, out);
}

void quality_write_problems(const struct quality *quality, struct buffer *out) {
  const struct symbolizer *symbolizer = &quality->capture->symbolizer;
  for (size_t i = 0, shown = 0; i < symbolizer->source_count && shown < PROBLEMS_SHOWN; i++)
    if (module_problem(symbolizer, i)) {
      buffer_printf(out,
                    "%s could not be read in full, so names or source lines may be missing: %s\n",
                    symbolizer->decoder->modules[i].path, module_problem(symbolizer, i));
      shown++;
    }
  if (quality->symbols.unnamed_jit_frames > quality->capture->recording.weighted_count / 20)
    buffer_append_text(
        out, "JIT code is shown as [jit]; for its names, have the runtime write a perf map, as "
             "`node --perf-basic-prof` does\n");
}

void sentences_log(const struct buffer *sentences) {
  const char *text = (const char *)sentences->data;
  for (size_t start = 0, end = 0; end < sentences->size; end++)
    if (text[end] == '\n') {
      log_info("%.*s", (int)(end - start), text + start);
      start = end + 1;
    }
}

static uint64_t tally_of(const sonde_Tally *tallies, size_t count, const char *reason) {
  for (size_t i = 0; i < count; i++)
    if (strcmp(tallies[i].reason, reason) == 0)
      return tallies[i].count;
  return 0;
}

static void advise_on_emptiness(const struct capture *capture) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  if (capture->call.result < 0 || totals->seen)
    return;
  if (capture->mode == CAPTURE_MODE_MEMORY)
    log_info("no samples: no allocation was seen, and those from before the capture cannot be; "
             "record while the target grows");
  else if (capture->started.wall_clock)
    log_info("no samples: no thread of the target lived for a whole period; raise -F");
  else if (capture->mode == CAPTURE_MODE_INTERRUPT)
    log_info("no samples: no thread of the target was running at any tick; record for longer, or "
             "see where it is with `sonde stacks`");
  else if (!capture->started.period_ns)
    log_info("no samples: the target caused too few '%s' events; lower -c, or record for longer",
             capture->started.event);
  else if (!capture->started.kernel_frames &&
           totals->target_cpu_ns > 10 * capture->started.period_ns)
    log_info("no samples: the target ran only in the kernel; run as root to sample there");
  else if (tally_of(totals->troubles, totals->troubles_count, "threads_not_permitted"))
    log_info("no samples: only root may sample a setuid program, or another user's");
  else if (strcmp(totals->end_reason, "exit") == 0)
    log_info("no samples: the target was idle or exited too soon, after %.1f ms of CPU time; give "
             "it more work, raise -F, or see where it waits with --mode wall",
             (double)totals->target_cpu_ns / 1e6);
  else
    log_info("no samples: the target was idle, with %.1f ms of CPU time; see where it waits with "
             "--mode wall, or find a busy process with `sonde ps`",
             (double)totals->target_cpu_ns / 1e6);
}

static void advise_on_losses(const sonde_ProfileTotals *totals) {
  uint64_t traced = tally_of(totals->lost, totals->lost_count, "already_traced");
  uint64_t refused = tally_of(totals->lost, totals->lost_count, "not_permitted");
  if (traced)
    log_info("threads that a debugger or another capture was tracing were skipped");
  if (refused || tally_of(totals->truncated, totals->truncated_count, "not_permitted"))
    log_info("the agent may not read some of the threads; run as root, or see `sonde doctor`");
  if (tallies_sum(totals->lost, totals->lost_count) - traced - refused > totals->seen / 100)
    log_info("more than 1%% of the samples were lost; lower -F, and see `sonde doctor`");
}

void quality_advise(const struct quality *quality) {
  advise_on_emptiness(quality->capture);
  AUTO_BUFFER struct buffer problems = {0};
  quality_write_problems(quality, &problems);
  sentences_log(&problems);
  if (quality->capture->mode != CAPTURE_MODE_MEMORY)
    advise_on_losses(capture_totals(quality->capture));
}

struct profile *capture_name_samples(struct capture *capture, const struct aggregate *samples,
                                     struct quality *quality) {
  *quality = (struct quality){capture};
  struct profile *profile =
      symbolizer_build(&capture->symbolizer, samples, &capture->started, &quality->symbols);
  if (!profile)
    return NULL;
  AUTO_BUFFER struct buffer title = {0};
  target_describe(&capture->request.target, capture->command, &title);
  struct profile_info info = *profile_info(profile);
  info.title = buffer_text(&title);
  profile_set_info(profile, &info);
  return profile;
}

static int estimate_memory(struct capture *capture) {
  return heap_estimate_build(&capture->estimate, &capture->heap, &capture->recording.samples,
                             capture_duration_ns(capture),
                             strcmp(capture_totals(capture)->end_reason, "exit") == 0);
}

static struct profile *show_memory(struct capture *capture, struct profile *profile) {
  struct profile_info info = *profile_info(profile);
  info.event_name = "";
  profile_set_info(profile, &info);
  if (profile_choose_heap_value(&profile, capture->heap_value) < 0) {
    profile_free(profile);
    return NULL;
  }
  capture->recording.weighted_count = profile_total(profile);
  return profile;
}

struct profile *capture_build_profile(struct capture *capture, struct quality *quality) {
  if (capture->mode == CAPTURE_MODE_MEMORY && estimate_memory(capture) < 0)
    return NULL;
  struct profile *profile = capture_name_samples(capture, &capture->recording.samples, quality);
  if (!profile)
    return NULL;
  profile_weigh_by_time(profile);
  AUTO_BUFFER struct buffer line = {0};
  quality_write_line(quality, &line);
  struct profile_info info = *profile_info(profile);
  info.quality = buffer_text(&line);
  info.duration_ns = capture_duration_ns(capture);
  const sonde_ProfileTotals *totals = capture_totals(capture);
  info.lost_waits = tally_of(totals->troubles, totals->troubles_count, "waits_lost");
  info.thinned_waits = tally_of(totals->troubles, totals->troubles_count, "waits_thinned");
  info.is_partial = capture->call.result < 0;
  profile_set_info(profile, &info);
  return capture->mode == CAPTURE_MODE_MEMORY ? show_memory(capture, profile) : profile;
}
