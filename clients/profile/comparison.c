#include "profile/comparison.h"

#include <math.h>
#include <string.h>

// Chance passes this many standard deviations about once in 16,000 times, so a table of a few
// hundred functions rarely has a false one.
static const double real_deviations = 4;

// Samples of unequal weights are worth fewer of equal ones: this is Kish's effective number.
static double effective_samples(const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  if (strcmp(info->count_unit, "nanoseconds") == 0 && info->period_ns)
    return (double)profile_total(profile) / (double)info->period_ns;
  if (!profile_counts_samples(profile) || profile_weight_scale(profile) > 1)
    return 0;
  double sum = 0, squares = 0;
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++) {
    const struct profile_sample *sample = profile_sample(profile, i);
    double weight = (double)profile_weight(profile, sample);
    sum += weight;
    squares += weight * weight / (double)MAX(sample->count, 1U);
  }
  return squares > 0 ? sum * sum / squares : 0;
}

struct comparison comparison_make(const struct profile *profile, const struct profile *old) {
  const struct profile *profiles[] = {[SIDE_NEW] = profile, [SIDE_OLD] = old};
  const struct profile_info *info = profile_info(profile), *old_info = profile_info(old);
  const char *event = *info->event_name ? info->event_name : old_info->event_name;
  bool is_time = !*event && *info->time_name && *old_info->time_name;
  struct comparison comparison = {
      .unit = info->compares_shares                         ? "percent"
              : is_time                                     ? "nanoseconds"
              : *event || profile_weight_scale(profile) > 1 ? "count"
                                                            : info->count_unit,
      .name = *event                                 ? event
              : !is_time                             ? info->count_name
              : strcmp(info->time_name, "cpu") == 0  ? "CPU time"
              : strcmp(info->time_name, "wall") == 0 ? "wall time"
                                                     : info->time_name,
      .is_by_share = info->compares_shares,
  };
  for (int i = 0; i < SIDE_COUNT; i++) {
    struct comparison_side *side = &comparison.sides[i];
    const struct profile_sample *sums = profile_sums(profiles[i]);
    side->weight = (double)profile_weight(profiles[i], sums);
    side->scale = comparison.is_by_share ? 100 / fmax(side->weight, 1)
                  : is_time              ? (double)sums->time_ns / fmax(side->weight, 1)
                                         : 1.0 / profile_weight_scale(profiles[i]);
    side->samples = effective_samples(profiles[i]);
    side->threads = fmin(profile_sizes(profiles[i]).threads, side->samples);
  }
  return comparison;
}

double comparison_amount(const struct comparison *comparison, enum side side, uint64_t weight) {
  return comparison->sides[side].scale * (double)weight;
}

double comparison_change(const struct comparison *comparison, const uint64_t weights[SIDE_COUNT]) {
  double now = comparison_amount(comparison, SIDE_NEW, weights[SIDE_NEW]);
  double before = comparison_amount(comparison, SIDE_OLD, weights[SIDE_OLD]);
  // Equal shares of unequal totals may differ in their last bits.
  return fabs(now - before) > 1e-12 * now ? now - before : 0;
}

// A timer measures a thread's whole time to within a sample. Which function each sample falls in is
// a draw, so a function's count is binomial.
bool comparison_is_real(const struct comparison *comparison, const uint64_t weights[SIDE_COUNT]) {
  double variance = 0;
  for (int i = 0; i < SIDE_COUNT; i++) {
    const struct comparison_side *side = &comparison->sides[i];
    if (side->samples <= 0)
      continue;
    double share = (double)weights[i] / side->weight;
    double sample = side->scale * side->weight / side->samples;
    variance += sample * sample * share * (side->samples * (1 - share) + side->threads);
  }
  return fabs(comparison_change(comparison, weights)) > real_deviations * sqrt(variance);
}
