#include "profile/merge.h"

#include "profile/copier.h"
#include "profile/spelling.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>

// "" if the file does not say, as folded stacks do not.
static const char *sampled_kind(const struct profile_info *info) {
  return *info->event_name ? info->event_name : info->time_name;
}

int profile_check_kinds(const struct profile *a, const struct profile *b, const char *verb,
                        struct error *error) {
  const char *first = profile_info(a)->count_name, *second = profile_info(b)->count_name;
  if (strcmp(first, second) == 0) {
    first = sampled_kind(profile_info(a));
    second = sampled_kind(profile_info(b));
  }
  if (*first && *second && strcmp(first, second) != 0)
    return ERROR(error, -EINVAL, "cannot %s %s with %s; give profiles of one kind", verb, first,
                 second);
  return 0;
}

static uint64_t events_of(const struct profile_sample *sample) {
  return sample->events;
}

// What one of them does not know, the sum does not know either.
static void reduce_to_common(struct profile *profile, const struct profile *other) {
  struct profile_info info = *profile_info(profile);
  if (*info.event_name && !*profile_info(other)->event_name) {
    profile_set_counts(profile, events_of);
    info.event_name = info.time_name = "";
  }
  if (!*profile_info(other)->time_name)
    info.time_name = "";
  if (profile_weight_scale(other) > profile_weight_scale(profile)) {
    profile_set_counts(profile, profile_count_in_millionths);
    info.count_unit = PROFILE_FRACTION_UNIT;
  }
  profile_set_info(profile, &info);
}

int profile_merge(struct profile **all, struct profile **next, size_t count, bool keeps_times,
                  struct error *error) {
  int result = profile_check_kinds(*all, *next, "merge", error)
                   ?: profiles_spell_alike(all, next, true, error);
  if (result < 0)
    return result;
  reduce_to_common(*all, *next);
  reduce_to_common(*next, *all);
  struct profile_info info = *profile_info(*all), more = *profile_info(*next);
  keeps_times =
      keeps_times && info.slot_ns && more.slot_ns && info.start_unix_ns && more.start_unix_ns;
  if (keeps_times && more.start_unix_ns < info.start_unix_ns) {
    struct profile *later = *all;
    *all = *next;
    *next = later;
    info = more;
    more = *profile_info(later);
  }
  if (!keeps_times)
    profile_drop_times(*all);
  uint64_t offset_ns = keeps_times ? more.start_unix_ns - info.start_unix_ns : 0;
  AUTO_PROFILE_COPIER struct profile_copier copier = {*next, *all};
  for (uint32_t i = 0, rows = profile_sizes(*next).samples; i < rows; i++) {
    struct timed_sample timed = profile_timed_sample(*next, i);
    timed.at_ns += offset_ns;
    profile_copier_add(&copier, timed);
  }

  profile_copier_add_waits(&copier);
  info.longer_than_ns = MAX(info.longer_than_ns, more.longer_than_ns);
  info.lost_waits += more.lost_waits;
  info.thinned_waits += more.thinned_waits;
  info.has_wakers |= more.has_wakers;

  char quality[64];
  info.is_partial |= more.is_partial;
  info.was_folded |= more.was_folded;
  snprintf(quality, sizeof quality, "the sum of %zu profiles%s", count + 1,
           info.is_partial ? ", not all complete" : "");
  info.quality = quality;
  info.title = strcmp(info.title, more.title) == 0 ? info.title : "several profiles";
  info.host = strcmp(info.host, more.host) == 0 ? info.host : "";
  info.period_ns = MIN(info.period_ns, more.period_ns);
  info.start_unix_ns = MIN(info.start_unix_ns, more.start_unix_ns);
  info.duration_ns = keeps_times ? MAX(info.duration_ns, offset_ns + more.duration_ns)
                                 : info.duration_ns + more.duration_ns;
  info.slot_ns = profile_info(*all)->slot_ns;
  info.lacks_threads &= more.lacks_threads;
  profile_set_info(*all, &info);
  return 0;
}
