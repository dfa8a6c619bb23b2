#include "recorder/listing.h"

#include "recorder/moment.h"
#include "run/arguments.h"
#include <inttypes.h>

static const char *state_name(const sonde_Recorder *recorder) {
  return recorder->state == sonde_RecorderState_RECORDER_RECORDING ? "recording"
         : recorder->state == sonde_RecorderState_RECORDER_WAITING ? "waiting"
                                                                   : "stopped";
}

static const char *target_text(const sonde_Recorder *recorder, struct buffer *text) {
  target_describe(&recorder->settings.target, (char *const[]){NULL}, text);
  return buffer_text(text);
}

static void print_duration(uint64_t duration_ns, FILE *out) {
  double seconds = (double)duration_ns / 1e9;
  // %g would go over to an exponent.
  if (seconds >= 100 * 3600)
    fprintf(out, "%.0f h", seconds / 3600);
  else if (seconds >= 3600)
    fprintf(out, "%.3g h", seconds / 3600);
  else
    fprintf(out, "%.3g %s", seconds >= 60 ? seconds / 60 : seconds, seconds >= 60 ? "min" : "s");
}

void recorder_print(const sonde_Recorder *recorder, FILE *out) {
  const sonde_RecorderStart *settings = &recorder->settings;
  AUTO_BUFFER struct buffer target = {0};
  fprintf(out, "%s: %s%s%s\n", settings->id, state_name(recorder),
          recorder->state_reason[0] ? ": " : "", recorder->state_reason);
  fprintf(out, "  target   %s, at %u Hz", target_text(recorder, &target), settings->hz);
  if (settings->wall_clock)
    fputs(" by wall clock", out);
  if (settings->longer_than_ns)
    fprintf(out, ", with waits of at least %g ms", (double)settings->longer_than_ns / 1e6);
  if (recorder->current_hz && recorder->current_hz < settings->hz)
    fprintf(out, ", lowered to %u Hz by a CPU budget", recorder->current_hz);
  if (recorder->newest_unix_ns)
    fprintf(out, "\n  history  %s to %s; keeps up to ",
            moment_format(recorder->oldest_unix_ns).text,
            moment_format(recorder->newest_unix_ns).text);
  else
    fputs("\n  history  none; keeps up to ", out);
  print_duration(settings->keep_ns, out);
  fprintf(out,
          "\n  samples  %" PRIu64 " since the agent started, %" PRIu64 " lost, %" PRIu64
          " truncated\n",
          recorder->samples, recorder->lost, recorder->truncated);
  fprintf(out, "  CPU      %.1f ms; budget %g%% of a core\n", (double)recorder->cpu_ns / 1e6,
          (double)settings->cpu_budget_ppm / PPM_PER_PERCENT);
  fprintf(out, "  memory   %.1f MiB of rings and history; budget %.1f MiB",
          (double)recorder->memory_bytes / MIB, (double)settings->memory_budget_bytes / MIB);
  if (recorder->evicted_segments)
    fprintf(out, "; %" PRIu64 " segments evicted", recorder->evicted_segments);
  if (recorder->stored_bytes || recorder->storage_failures || recorder->storage_problem[0])
    fprintf(out, "\n  stored   %.1f MiB", (double)recorder->stored_bytes / MIB);
  if (recorder->storage_failures)
    fprintf(out, "; %" PRIu64 " failed writes", recorder->storage_failures);
  fprintf(out, "%s%s\n", recorder->storage_problem[0] ? "; not storing now: " : "",
          recorder->storage_problem);
}

void recorder_add_json(const sonde_Recorder *recorder, struct json_builder *json) {
  const sonde_RecorderStart *settings = &recorder->settings;
  AUTO_BUFFER struct buffer target = {0};
  json_object *object = json_add(json, json->root, NULL, json_object_new_object());
  json_add_text(json, object, "id", settings->id);
  json_add_text(json, object, "state", state_name(recorder));
  json_add_text(json, object, "state_reason", recorder->state_reason);
  json_add_text(json, object, "target", target_text(recorder, &target));
  json_add_text(json, object, "mode", settings->wall_clock ? "wall" : "cpu");
  json_add_text(json, object, "storage_problem", recorder->storage_problem);
  const struct {
    const char *key;
    uint64_t value;
  } numbers[] = {
      {"hz", settings->hz},
      {"current_hz", recorder->current_hz},
      {"longer_than_ns", settings->longer_than_ns},
      {"keep_ns", settings->keep_ns},
      {"cpu_budget_ppm", settings->cpu_budget_ppm},
      {"memory_budget_bytes", settings->memory_budget_bytes},
      {"oldest_unix_ns", recorder->oldest_unix_ns},
      {"newest_unix_ns", recorder->newest_unix_ns},
      {"samples", recorder->samples},
      {"lost", recorder->lost},
      {"truncated", recorder->truncated},
      {"cpu_ns", recorder->cpu_ns},
      {"memory_bytes", recorder->memory_bytes},
      {"history_bytes", recorder->history_bytes},
      {"evicted_segments", recorder->evicted_segments},
      {"stored_bytes", recorder->stored_bytes},
      {"storage_failures", recorder->storage_failures},
  };
  for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
    json_add_number(json, object, numbers[i].key, numbers[i].value);
}
