#include "top/compaction.h"

#include "base/clock.h"
#include "capture/quality.h"
#include "proto/tally.h"
#include "run/arguments.h"
#include <errno.h>

enum {
  BUILD_ATTEMPTS = 4
};

static void balance_sources(struct symbolizer *symbolizer, size_t limit) {
  symbolizer_open_sources(symbolizer);
  if (symbolizer->source_count <= limit)
    return;
  AUTO_FREE bool *used = recording_modules_in_use(symbolizer->recording);
  size_t loaded = 0;
  for (size_t i = 0; i < symbolizer->source_count; i++)
    loaded += symbolizer->sources[i] != NULL;
  for (size_t i = 0; used && i < symbolizer->source_count; i++) {
    struct recorded_module module = symbolizer->recording->modules[i];
    if (used[i + 1] && !symbolizer->sources[i]) {
      symbolizer->sources[i] = source_open(symbolizer->client, &module, symbolizer->options);
    } else if (!used[i + 1] && loaded > limit) {
      source_free(symbolizer->sources[i]);
      symbolizer->sources[i] = NULL;
    }
  }
}

static int keep_threads(struct recording *recording, struct interner *kept) {
  for (size_t i = 0; i < recording->wire_threads.count; i++) {
    uint32_t *number = &recording->wire_threads.ours[i];
    if (interner_add(kept, interner_key(&recording->threads, *number),
                     sizeof(struct recorded_thread), number) < 0)
      return -ENOMEM;
  }
  return 0;
}

// The stream defines a caller before what it calls, so one pass in its order renumbers them all.
static int keep_stacks(struct recording *recording, struct interner *frames,
                       struct interner *stacks) {
  AUTO_FREE uint32_t *renumbered = calloc(recording->stacks.count + 1, sizeof *renumbered);
  for (size_t i = 0; renumbered && i < recording->wire_stacks.count; i++) {
    uint32_t *number = &recording->wire_stacks.ours[i];
    struct recorded_stack stack =
        *(const struct recorded_stack *)interner_key(&recording->stacks, *number);
    if (stack.caller < RECORDING_TRUNCATED_ROOT)
      stack.caller = renumbered[stack.caller];
    if (interner_add(frames, interner_key(&recording->frames, stack.frame),
                     sizeof(struct recorded_frame), &stack.frame) < 0 ||
        interner_add(stacks, &stack, sizeof stack, &renumbered[*number]) < 0)
      return -ENOMEM;
    *number = renumbered[*number];
  }
  return renumbered ? 0 : -ENOMEM;
}

static void interner_replace(struct interner *old, struct interner new) {
  interner_free(old);
  *old = new;
}

// Keeps only what the stream can still refer to, which the agent bounds. There must be no samples.
static int compact(struct recording *recording) {
  struct interner frames = {0}, stacks = {0}, threads = {0};
  int result = keep_stacks(recording, &frames, &stacks);
  if (result == 0)
    result = keep_threads(recording, &threads);
  if (result < 0)
    recording->wire_stacks.count = recording->wire_threads.count = 0;
  interner_replace(&recording->frames, frames);
  interner_replace(&recording->stacks, stacks);
  interner_replace(&recording->threads, threads);
  return result;
}

// A stream never retires a module's number, so only a new stream can forget modules.
static void restart(struct compaction *compaction, struct capture *capture) {
  sonde_ProfileRequest request = capture->request;
  uint64_t elapsed_ns = clock_now_ns() - capture->start_ns;
  if (request.duration_ns && elapsed_ns >= request.duration_ns)
    return;
  request.duration_ns -= request.duration_ns ? elapsed_ns : 0;
  request.has_target = true;
  if (!target_is_set(&request.target))
    request.target.pids[request.target.pids_count++] = launch_pid(capture->launch);

  compaction->lost_before_restart = compaction_lost(compaction, capture);
  compaction->restarts++;
  struct client_call old = capture->call;
  client_abandon(capture->client, &capture->call);
  symbolizer_free(&capture->symbolizer);
  recording_free(&capture->recording);
  capture->symbolizer =
      (struct symbolizer){capture->client, &capture->recording, &capture->symbols};
  capture->call = (struct client_call){.service = old.service,
                                       .method = old.method,
                                       .request_type = old.request_type,
                                       .request = &request,
                                       .reply_type = old.reply_type,
                                       .reply = old.reply,
                                       .end_type = old.end_type,
                                       .end = old.end,
                                       .received = old.received,
                                       .context = old.context};
  client_start(capture->client, &capture->call);
  capture->call.request = NULL;
}

struct profile *compaction_take(struct compaction *compaction, struct capture *capture) {
  struct recording *recording = &capture->recording;
  struct profile *profile = NULL;
  // Samples that arrive while names are fetched from the agent are not in the profile.
  uint64_t named = UINT64_MAX;
  for (int i = 0; i < BUILD_ATTEMPTS && named != recording->sample_count; i++) {
    named = recording->sample_count;
    profile_free(profile);
    balance_sources(&capture->symbolizer, compaction->limits.loaded_modules);
    profile = symbolizer_build(&capture->symbolizer, &capture->started, &(struct symbol_totals){0});
  }
  recording_clear_samples(recording);
  if (recording->module_count > compaction->limits.modules && !capture->call.is_done &&
      !capture->is_stopping)
    restart(compaction, capture);
  if (MAX(recording->stacks.count, recording->threads.count) <= compaction->limits.table_rows ||
      compact(recording) == 0)
    return profile;
  profile_free(profile);
  return NULL;
}

uint64_t compaction_lost(const struct compaction *compaction, const struct capture *capture) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  return compaction->lost_before_restart + tallies_sum(totals->lost, totals->lost_count);
}
