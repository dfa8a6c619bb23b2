#include "recorder/history.h"

#include "base/clock.h"
#include "base/text.h"
#include "capture/quality.h"
#include "recorder/moment.h"
#include "recorder/recorders.h"
#include "recorder/replay.h"
#include <errno.h>
#include <inttypes.h>

enum {
  SHORT_WINDOW_S = 20,
  SHORT_SLOT_MS = 250,
};

// A dump is named and summed up as a capture is.
struct fetch {
  struct capture capture;
  struct replay replay;
  sonde_RecorderDumped dumped;
  const struct history_request *request;
  struct history *history;
};

// The reply, which has the window, comes before any data.
static void fetch_set_window(struct fetch *fetch) {
  struct recording *recording = &fetch->capture.recording;
  const sonde_RecorderWindow *window = &fetch->history->window;
  if (recording->to_ns)
    return;
  recording->to_ns = MAX(window->to_unix_ns, 1U);
  recording->from_ns = MIN(window->from_unix_ns, recording->to_ns);
  struct sample_table *table = &recording->samples.table;
  sample_table_keep_times(
      table, profile_times_for(fetch->request->times, window->recorder.settings.wall_clock));
  // A recorder takes few samples a second.
  if (table->is_coarse)
    table->slot_ns = recording->to_ns - recording->from_ns <= SHORT_WINDOW_S * NS_PER_S
                         ? SHORT_SLOT_MS * NS_PER_MS
                         : NS_PER_S;
}

static int dump_received(void *context, const uint8_t *data, size_t size) {
  struct fetch *fetch = context;
  fetch_set_window(fetch);
  fetch->capture.stream_bytes += size;
  return replay_feed(&fetch->replay, data, size);
}

struct opening {
  struct recorded_module *module;
  sonde_Module found;
  struct client_call call;
};

// One that the agent no longer has may still be on this machine, or be found by its build id.
static void opening_finish(struct client *client, struct recording *recording,
                           struct opening *opening) {
  struct recorded_module *module = opening->module;
  const sonde_Module *found = &opening->found;
  if (client_wait(client, &opening->call) < 0)
    return;
  module->id = found->id;
  if (module->kind != sonde_ModuleKind_MODULE_FILE)
    return;
  module->debug_size = found->debug_size;
  module->device = found->device;
  module->inode = found->inode;
  module->modified_ns = found->modified_ns;
  const char *boot = interner_text(&recording->decoder.text, found->boot_id);
  module->boot_id = boot ? boot : "";
}

// The ids in a segment were those of its own time.
static int open_modules(struct fetch *fetch) {
  enum {
    AT_ONCE = LIMIT_SESSION_CALLS / 2
  };
  struct client *client = fetch->capture.run.client;
  struct recording *recording = &fetch->capture.recording;
  AUTO_FREE bool *used = aggregate_modules_in_use(&recording->samples, &recording->decoder);
  AUTO_FREE struct opening *openings = malloc(AT_ONCE * sizeof *openings);
  if (!used || !openings)
    return -ENOMEM;
  sonde_RecorderModule request;
  TEXT_COPY(request.id, fetch->history->window.recorder.settings.id);
  for (size_t next = 0, count = 0; next < recording->decoder.module_count; count = 0) {
    for (; next < recording->decoder.module_count && count < AT_ONCE; next++) {
      struct recorded_module *module = &recording->decoder.modules[next];
      module->id = 0;
      if (!used[next + 1]) {
        module->kind = sonde_ModuleKind_MODULE_MISSING;
        module->problem = "";
      } else if (module->kind != sonde_ModuleKind_MODULE_RUNTIME && (request.key = module->key)) {
        struct opening *opening = &openings[count++];
        opening->module = module;
        opening->call = (struct client_call){"recorder",
                                             sonde_RecorderMethod_RECORDER_OPEN_MODULE,
                                             sonde_RecorderModule_fields,
                                             sonde_Module_fields,
                                             .request = &request,
                                             &opening->found};
        client_start(client, &opening->call);
      }
    }
    for (size_t i = 0; i < count; i++)
      opening_finish(client, recording, &openings[i]);
  }
  return 0;
}

static bool begins_late(const struct fetch *fetch) {
  const sonde_RecorderDump *asked = &fetch->request->window;
  const sonde_RecorderWindow *window = &fetch->history->window;
  return asked->last_ns ? window->to_unix_ns - window->from_unix_ns < asked->last_ns
                        : window->from_unix_ns > asked->from_unix_ns;
}

static uint64_t damaged_segments(const struct fetch *fetch) {
  return fetch->dumped.damaged_segments + fetch->replay.malformed_segments;
}

// Only eviction from memory loses anything, and then only what the disk does not have.
static bool has_evicted(const struct fetch *fetch) {
  const sonde_Recorder *recorder = &fetch->history->window.recorder;
  return begins_late(fetch) && recorder->evicted_segments && !recorder->stored_bytes;
}

static void write_warnings(const struct fetch *fetch, struct buffer *out) {
  const sonde_Recorder *recorder = &fetch->history->window.recorder;
  const struct replay *replay = &fetch->replay;
  const sonde_RecorderDump *asked = &fetch->request->window;
  if (begins_late(fetch) && recorder->oldest_unix_ns && (asked->last_ns || asked->from_unix_ns))
    buffer_printf(out, "the history goes back only to %s\n",
                  moment_format(recorder->oldest_unix_ns).text);
  for (size_t i = 0; i < MIN(replay->gap_count, REPLAY_GAPS_KEPT); i++)
    buffer_printf(out, "nothing was recorded from %s to %s\n",
                  moment_format(replay->gaps[i].from_unix_ns).text,
                  moment_format(replay->gaps[i].to_unix_ns).text);
  if (damaged_segments(fetch))
    buffer_printf(out,
                  "%" PRIu64 " stored segment%s cut short or damaged, as by a kill of the agent or "
                  "a torn write; all before the damage was read, and %" PRIu64
                  " bytes after it were not\n",
                  damaged_segments(fetch), damaged_segments(fetch) == 1 ? " is" : "s are",
                  fetch->dumped.damaged_bytes);
  if (replay->started.period_ns && !replay->started.kernel_frames)
    buffer_append_text(out, "time in the kernel is left out; sampling it needs root\n");
  const struct interner *notices = &replay->recording->decoder.notices;
  for (uint32_t i = 0; i < notices->count; i++)
    buffer_printf(out, "%s\n", (const char *)interner_key(notices, i));
  if (fetch->dumped.problem[0])
    buffer_printf(out, "stored history could not be read: %s\n", fetch->dumped.problem);
  if (recorder->storage_problem[0])
    buffer_printf(out, "new history is not being stored: %s\n", recorder->storage_problem);
}

static void write_line(const struct fetch *fetch, const struct quality *quality,
                       struct buffer *out) {
  const sonde_Recorder *recorder = &fetch->history->window.recorder;
  const struct replay *replay = &fetch->replay;
  quality_write_accounts(quality, out);
  if (replay->gap_count)
    buffer_printf(
        out, "; %" PRIu64 " gap%s of %.1f s", replay->gap_count, replay->gap_count == 1 ? "" : "s",
        (double)(replay->totals.duration_ns - MIN(replay->covered_ns, replay->totals.duration_ns)) /
            1e9);
  if (damaged_segments(fetch))
    buffer_printf(out, "; %" PRIu64 " damaged segment%s", damaged_segments(fetch),
                  damaged_segments(fetch) == 1 ? "" : "s");
  if (has_evicted(fetch))
    buffer_append_text(out, "; older history was evicted to keep the memory budget");
  buffer_printf(out, "; recorder: %.1f ms CPU, %.1f MiB memory",
                (double)replay->totals.agent_cpu_ns / 1e6, (double)recorder->memory_bytes / MIB);
}

static void write_statistics(const struct fetch *fetch, const struct quality *quality,
                             struct buffer *out) {
  const sonde_RecorderWindow *window = &fetch->history->window;
  AUTO_JSON_BUILDER struct json_builder json = {json_object_new_object()};
  quality_add_json(quality, &json);
  json_add_text(&json, json.root, "recorder", window->recorder.settings.id);
  json_add_number(&json, json.root, "from_unix_ns", window->from_unix_ns);
  json_add_number(&json, json.root, "to_unix_ns", window->to_unix_ns);
  json_add_number(&json, json.root, "covered_ns", fetch->replay.covered_ns);
  json_add_number(&json, json.root, "gaps", fetch->replay.gap_count);
  json_add_number(&json, json.root, "damaged_segments", damaged_segments(fetch));
  json_add_number(&json, json.root, "damaged_bytes", fetch->dumped.damaged_bytes);
  json_add_number(&json, json.root, "evicted_segments", window->recorder.evicted_segments);
  statistics_write(&json, out);
}

static int fetch_build(struct fetch *fetch) {
  struct capture *capture = &fetch->capture;
  struct history *history = fetch->history;
  recorder_make_printable(&history->window.recorder);
  text_make_printable(fetch->dumped.problem);
  fetch_set_window(fetch);
  replay_finish(&fetch->replay);
  history->covered_ns = fetch->replay.covered_ns;
  capture->request.target = history->window.recorder.settings.target;
  capture->final_totals = fetch->replay.totals;
  TEXT_COPY(capture->final_totals.end_reason, "duration");
  capture->started = fetch->replay.started;
  capture->started.start_unix_ns = capture->recording.from_ns;
  capture->started.weight_is_time = true;
  capture->mode = capture->started.wall_clock ? CAPTURE_MODE_WALL : CAPTURE_MODE_CPU;
  if (!capture->started.period_ns)
    capture->started.period_ns = NS_PER_S / MAX(history->window.recorder.settings.hz, 1U);
  text_make_printable(capture->started.event);
  capture->symbolizer = (struct symbolizer){capture->run.client, &capture->recording.decoder,
                                            &fetch->request->symbols, true};

  struct quality quality;
  if (open_modules(fetch) < 0 || !(history->profile = capture_build_profile(capture, &quality)))
    return -ENOMEM;
  AUTO_BUFFER struct buffer line = {0};
  write_line(fetch, &quality, &line);
  struct profile_info info = *profile_info(history->profile);
  info.quality = buffer_text(&line);
  profile_set_info(history->profile, &info);
  write_statistics(fetch, &quality, &history->statistics);
  write_warnings(fetch, &history->warnings);
  quality_write_problems(&quality, &history->warnings);
  return profile_failed(history->profile) ? -ENOMEM : 0;
}

int history_fetch(struct client *client, const struct history_request *request,
                  struct history *history, struct error *error) {
  static char *const no_command[] = {NULL};
  AUTO_FREE struct fetch *fetch = calloc(1, sizeof *fetch);
  if (!fetch)
    return ERROR(error, -ENOMEM, "out of memory");
  struct capture *capture = &fetch->capture;
  fetch->request = request;
  fetch->history = history;
  fetch->replay.recording = &capture->recording;
  capture->command = no_command;
  capture->run.client = client;
  capture->call = (struct client_call){"recorder",
                                       sonde_RecorderMethod_RECORDER_DUMP,
                                       sonde_RecorderDump_fields,
                                       sonde_RecorderWindow_fields,
                                       sonde_RecorderDumped_fields,
                                       &request->window,
                                       &history->window,
                                       &fetch->dumped,
                                       dump_received,
                                       fetch};
  int result = client_call(client, &capture->call);
  *error = capture->call.error;
  if (result == 0 && (result = fetch_build(fetch)) < 0)
    error_format(error, "out of memory");
  // Names that the agent had to give would be missing, and nothing else would say so.
  if (result == 0 && client_is_lost(client))
    result = ERROR(error, -ECONNRESET,
                   "the connection to the agent was lost while the frames were being named");
  symbolizer_free(&capture->symbolizer);
  recording_free(&capture->recording);
  replay_free(&fetch->replay);
  return result;
}

void history_free(struct history *history) {
  profile_free(history->profile);
  buffer_free(&history->statistics);
  buffer_free(&history->warnings);
}
