#include "top/intake.h"

#include "capture/quality.h"
#include "proto/tally.h"

static void balance_sources(struct symbolizer *symbolizer, const struct aggregate *samples,
                            size_t limit) {
  symbolizer_open_sources(symbolizer);
  if (symbolizer->source_count <= limit)
    return;
  AUTO_FREE bool *used = aggregate_modules_in_use(samples, symbolizer->decoder);
  size_t loaded = 0;
  for (size_t i = 0; i < symbolizer->source_count; i++)
    loaded += symbolizer->sources[i] != NULL;
  for (size_t i = 0; used && i < symbolizer->source_count; i++) {
    struct recorded_module module = symbolizer->decoder->modules[i];
    if (used[i + 1] && !symbolizer->sources[i]) {
      symbolizer->sources[i] = source_open(symbolizer->client, &module, symbolizer->options);
    } else if (!used[i + 1] && loaded > limit) {
      source_free(symbolizer->sources[i]);
      symbolizer->sources[i] = NULL;
    }
  }
}

struct profile *intake_take(struct intake *intake, struct capture *capture) {
  const struct profile_decoder *decoder = &capture->recording.decoder;
  CLEANUP(aggregate_clear) struct aggregate samples = aggregate_take(&capture->recording.samples);
  balance_sources(&capture->symbolizer, &samples, intake->limits.loaded_modules);
  struct profile *profile = capture_name_samples(capture, &samples, &(struct quality){0});
  if (profile)
    profile_weigh_by_time(profile);
  // A stream never retires the number of a module or a function, so only a new one forgets them.
  uint64_t lost = intake_lost(intake, capture);
  if ((decoder->module_count > intake->limits.modules ||
       decoder->functions.count > intake->limits.functions) &&
      capture_restart(capture)) {
    intake->lost_before_restart = lost;
    intake->restarts++;
  }
  return profile;
}

uint64_t intake_lost(const struct intake *intake, const struct capture *capture) {
  const sonde_ProfileTotals *totals = capture_totals(capture);
  return intake->lost_before_restart + tallies_sum(totals->lost, totals->lost_count);
}
