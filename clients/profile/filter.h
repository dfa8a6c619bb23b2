// Chooses samples by their stacks, threads and times.
#pragma once

#include "base/error.h"
#include "profile/copier.h"
#include <regex.h>

// Gives a time as nanoseconds since the start of the profile that has this info.
typedef int profile_time_parser(const char *text, const struct profile_info *info,
                                uint64_t *since_ns, struct error *error);

// Zeroed passes everything.
struct profile_filter {
  const regex_t *focus, *ignore; // for the names of frames, and for states such as [sleeping]
  const regex_t *thread;         // for a thread's name, or for the whole of its pid or tid
  const char *from, *to;
  profile_time_parser *parse_time;
};

bool profile_filter_is_empty(const struct profile_filter *filter);

// What is known of each row of a table.
struct row_flags {
  uint8_t *of;
  size_t count, capacity;
};

// Copies the samples that pass a filter. Zeroed can be freed.
struct profile_selector {
  struct profile_copier copier;
  const struct profile_filter *filter;
  uint64_t from_ns, to_ns, start_unix_ns;
  struct profile_sample seen;
  struct row_flags functions, locations, stacks, threads;
  const char *state; // the last one, and its flags
  uint8_t state_flags;
};

// Sets the info of `to` from that of the source. -EDOM if the source lacks what the filter needs.
int profile_selector_start(struct profile_selector *selector, const struct profile_filter *filter,
                           const struct profile_info *info, enum profile_times times,
                           struct profile *to, struct error *error);
// The profile whose threads and stacks the next samples have. It may grow meanwhile.
void profile_selector_set_source(struct profile_selector *selector, const struct profile *from);
void profile_selector_add(struct profile_selector *selector, struct timed_sample timed);
// A wait passes whole if any of it is within the times. Its waker's stack counts as its own.
void profile_selector_add_wait(struct profile_selector *selector, const struct profile_wait *wait);
// Says in the quality line how much was kept.
void profile_selector_finish(struct profile_selector *selector);
void profile_selector_free(struct profile_selector *selector);

// For each wait of the profile, whether its stacks and its thread pass. NULL when out of memory.
bool *profile_filter_waits(const struct profile *profile, const struct profile_filter *filter);

// Replaces a profile with the part of it that passes.
int profile_filter_apply(struct profile **profile, const struct profile_filter *filter,
                         struct error *error);
