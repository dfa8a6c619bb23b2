#include "latency/slow_calls.h"

#include "base/table.h"
#include "profile/stack_frames.h"
#include <errno.h>

static int compare_calls(const void *left, const void *right) {
  const struct slow_call *a = left, *b = right;
  return (a->duration_ns < b->duration_ns) - (a->duration_ns > b->duration_ns);
}

static int compare_sites(const void *left, const void *right) {
  const struct slow_site *a = left, *b = right;
  return (a->total_ns < b->total_ns) - (a->total_ns > b->total_ns);
}

// A row has several calls only if they ended within microseconds, or memory ran short.
int slow_calls_gather(struct slow_calls *slow, const struct profile *profile) {
  uint32_t count = profile_sizes(profile).samples;
  AUTO_FREE uint64_t *keys = stack_sites(profile);
  CLEANUP(table_free) struct table sites = {0};
  slow->calls = calloc(count + 1, sizeof *slow->calls);
  slow->sites = calloc(count + 1, sizeof *slow->sites);
  if (!keys || !slow->calls || !slow->sites)
    return -ENOMEM;
  for (uint32_t i = 0; i < count; i++) {
    struct timed_sample timed = profile_timed_sample(profile, i);
    const struct profile_sample *row = &timed.sample;
    uint64_t duration_ns = row->time_ns / MAX(row->count, 1U), key = stack_site(keys, row->stack);
    slow->calls[slow->call_count++] =
        (struct slow_call){profile_info(profile)->start_unix_ns + timed.at_ns - duration_ns,
                           duration_ns, row->thread, row->stack};
    struct slow_site *site = table_get(&sites, key);
    if (!site && table_put(&sites, key, site = &slow->sites[slow->site_count++]) < 0)
      return -ENOMEM;
    *site = (struct slow_site){key, site->count + row->count, site->total_ns + row->time_ns,
                               MAX(site->max_ns, duration_ns), row->stack};
  }
  qsort(slow->calls, slow->call_count, sizeof *slow->calls, compare_calls);
  qsort(slow->sites, slow->site_count, sizeof *slow->sites, compare_sites);
  return 0;
}

void slow_calls_free(struct slow_calls *slow) {
  free(slow->calls);
  free(slow->sites);
}

static uint64_t time_of(const struct profile_sample *sample) {
  return sample->time_ns;
}

void slow_calls_weigh(struct profile *profile, const char *quality) {
  struct profile_info info = *profile_info(profile);
  info.count_name = "latency";
  info.count_unit = "nanoseconds";
  info.quality = quality;
  profile_set_info(profile, &info);
  profile_set_counts(profile, time_of);
}
