#include "profile/filter.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/clock.h"
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
  IS_FOCUSED = 1,
  IS_IGNORED = 2,
};

bool profile_filter_is_empty(const struct profile_filter *filter) {
  return !filter->focus && !filter->ignore && !filter->thread && !filter->from && !filter->to;
}

static bool matches(const regex_t *pattern, const char *text) {
  return pattern && regexec(pattern, text, 0, NULL, 0) == 0;
}

static bool matches_whole(const regex_t *pattern, uint32_t number) {
  char text[16];
  regmatch_t match;
  int length = snprintf(text, sizeof text, "%u", number);
  return number && regexec(pattern, text, 1, &match, 0) == 0 && match.rm_eo - match.rm_so == length;
}

static uint8_t flags_of_name(const struct profile_filter *filter, const char *name) {
  return (uint8_t)((matches(filter->focus, name) ? IS_FOCUSED : 0) |
                   (matches(filter->ignore, name) ? IS_IGNORED : 0));
}

static uint8_t flags_of_function(const struct profile_selector *selector, uint32_t index) {
  return flags_of_name(selector->filter, profile_function(selector->copier.from, index)->name);
}

static uint8_t flags_of_location(const struct profile_selector *selector, uint32_t index) {
  struct profile_location location = profile_location(selector->copier.from, index);
  uint8_t flags = 0;
  for (size_t i = 0; i < location.line_count; i++)
    flags |= selector->functions.of[location.lines[i].function];
  return flags;
}

static uint8_t flags_of_stack(const struct profile_selector *selector, uint32_t index) {
  struct profile_stack stack = profile_stack(selector->copier.from, index);
  return (uint8_t)(selector->locations.of[stack.location] |
                   (stack.caller == PROFILE_NONE ? 0 : selector->stacks.of[stack.caller]));
}

static uint8_t flags_of_thread(const struct profile_selector *selector, uint32_t index) {
  const struct profile_thread *thread = profile_thread(selector->copier.from, index);
  const regex_t *pattern = selector->filter->thread;
  return !pattern || matches(pattern, thread->comm) || matches_whole(pattern, thread->tid) ||
                 matches_whole(pattern, thread->pid)
             ? 0
             : IS_IGNORED;
}

static bool cover(struct profile_selector *selector, struct row_flags *flags, size_t count,
                  uint8_t (*flags_of)(const struct profile_selector *selector, uint32_t index)) {
  if (count > flags->count && ARRAY_RESERVE(flags->of, flags->capacity, count) < 0)
    return false;
  for (; flags->count < count; flags->count++)
    flags->of[flags->count] = flags_of(selector, (uint32_t)flags->count);
  return true;
}

static uint8_t flags_of_state(struct profile_selector *selector, const char *state) {
  if (state != selector->state) {
    char name[64];
    snprintf(name, sizeof name, "[%s]", state);
    selector->state = state;
    selector->state_flags = *state ? flags_of_name(selector->filter, name) : 0;
  }
  return selector->state_flags;
}

static bool cover_all(struct profile_selector *selector) {
  struct profile_sizes sizes = profile_sizes(selector->copier.from);
  return cover(selector, &selector->functions, sizes.functions, flags_of_function) &&
         cover(selector, &selector->locations, sizes.locations, flags_of_location) &&
         cover(selector, &selector->stacks, sizes.stacks, flags_of_stack) &&
         cover(selector, &selector->threads, sizes.threads, flags_of_thread);
}

static bool passes(struct profile_selector *selector, const struct profile_sample *sample,
                   uint32_t waker_stack) {
  if (!cover_all(selector)) {
    profile_fail(selector->copier.to);
    return false;
  }
  assert(selector->threads.of);
  unsigned flags = selector->threads.of[sample->thread] | flags_of_state(selector, sample->state) |
                   (sample->stack == PROFILE_NONE ? 0U : selector->stacks.of[sample->stack]) |
                   (waker_stack == PROFILE_NONE ? 0U : selector->stacks.of[waker_stack]);
  return flags == (selector->filter->focus ? IS_FOCUSED : 0U);
}

static bool wait_passes(struct profile_selector *selector, const struct profile_wait *wait) {
  return passes(selector,
                &(struct profile_sample){wait->thread, wait->stack, thread_state_name(wait->state)},
                wait->waker_stack);
}

void profile_selector_add_wait(struct profile_selector *selector, const struct profile_wait *wait) {
  uint64_t start_ns = selector->start_unix_ns, room_ns = UINT64_MAX - start_ns;
  if (profile_filter_is_empty(selector->filter) ||
      (profile_wait_overlaps(wait, start_ns + MIN(selector->from_ns, room_ns),
                             start_ns + MIN(selector->to_ns, room_ns)) &&
       wait_passes(selector, wait)))
    profile_copier_add_wait(&selector->copier, *wait);
}

void profile_selector_add(struct profile_selector *selector, struct timed_sample timed) {
  profile_sample_add_values(&selector->seen, &timed.sample);
  if (!profile_filter_is_empty(selector->filter) &&
      !(timed_sample_clip(&timed, selector->from_ns, selector->to_ns) &&
        passes(selector, &timed.sample, PROFILE_NONE)))
    return;
  timed.at_ns -= selector->from_ns;
  profile_copier_add(&selector->copier, timed);
}

static int choose_window(struct profile_selector *selector, struct profile_info *info,
                         struct error *error) {
  const struct profile_filter *filter = selector->filter;
  if (!filter->from && !filter->to)
    return 0;
  if (!info->slot_ns)
    return ERROR(error, -EDOM,
                 "its samples have no times, which --from and --to need; record to a .sonde file");
  if ((filter->from && filter->parse_time(filter->from, info, &selector->from_ns, error) < 0) ||
      (filter->to && filter->parse_time(filter->to, info, &selector->to_ns, error) < 0))
    return -EDOM;
  if (selector->from_ns >= selector->to_ns && filter->from && filter->to && selector->to_ns)
    return ERROR(error, -EDOM, "--from must be earlier than --to");
  uint64_t end_ns = MIN(selector->to_ns, info->duration_ns);
  info->duration_ns = end_ns - MIN(end_ns, selector->from_ns);
  info->start_unix_ns += info->start_unix_ns ? selector->from_ns : 0;
  return 0;
}

static int fail_for_threads(struct error *error) {
  return ERROR(error, -EDOM, "it does not name its threads, which --thread needs");
}

int profile_selector_start(struct profile_selector *selector, const struct profile_filter *filter,
                           const struct profile_info *info, enum profile_times times,
                           struct profile *to, struct error *error) {
  *selector = (struct profile_selector){
      .copier.to = to, .filter = filter, .to_ns = UINT64_MAX, .start_unix_ns = info->start_unix_ns};
  struct profile_info narrowed = *info;
  if (filter->thread && info->lacks_threads)
    return fail_for_threads(error);
  int result = choose_window(selector, &narrowed, error);
  profile_set_info(to, &narrowed);
  // Slots that are coarse already are kept as they are.
  if (times == PROFILE_TIMES_NONE || (info->slot_ns && info->slot_ns < NS_PER_MS))
    profile_keep_times(to, profile_times_for(times, info->longer_than_ns));
  return result;
}

void profile_selector_set_source(struct profile_selector *selector, const struct profile *from) {
  profile_copier_clear(&selector->copier);
  selector->copier.from = from;
  selector->functions.count = selector->locations.count = 0;
  selector->stacks.count = selector->threads.count = 0;
  selector->state = NULL;
}

void profile_selector_finish(struct profile_selector *selector) {
  struct profile *profile = selector->copier.to;
  if (profile_filter_is_empty(selector->filter))
    return;
  struct profile_info info = *profile_info(profile);
  uint64_t seen = profile_weight(profile, &selector->seen);
  AUTO_BUFFER struct buffer line = {0};
  buffer_printf(&line, "filtered to %.1f%% of the profile%s%s",
                100 * (double)profile_weight(profile, profile_sums(profile)) /
                    (double)MAX(seen, 1U),
                *info.quality ? "; in all, " : "", info.quality);
  info.quality = buffer_text(&line);
  profile_set_info(profile, &info);
}

void profile_selector_free(struct profile_selector *selector) {
  profile_copier_clear(&selector->copier);
  free(selector->functions.of);
  free(selector->locations.of);
  free(selector->stacks.of);
  free(selector->threads.of);
}

bool *profile_filter_waits(const struct profile *profile, const struct profile_filter *filter) {
  CLEANUP(profile_selector_free)
  struct profile_selector selector = {.copier.from = profile, .filter = filter};
  const struct wait_table *waits = profile_waits(profile);
  bool *passing = cover_all(&selector) ? calloc(waits->count + 1, sizeof *passing) : NULL;
  for (size_t i = 0; passing && i < waits->count; i++)
    passing[i] = wait_passes(&selector, &waits->rows[i]);
  return passing;
}

static bool names_a_thread(const struct profile *profile) {
  for (uint32_t i = 0; i < profile_sizes(profile).threads; i++) {
    const struct profile_thread *thread = profile_thread(profile, i);
    if (*thread->comm || thread->pid || thread->tid)
      return true;
  }
  return !profile_sizes(profile).samples;
}

int profile_filter_apply(struct profile **profile, const struct profile_filter *filter,
                         struct error *error) {
  if (profile_filter_is_empty(filter))
    return 0;
  if (filter->thread && !names_a_thread(*profile))
    return fail_for_threads(error);
  AUTO_PROFILE struct profile *whole = *profile;
  if (!(*profile = profile_new()))
    return ERROR(error, -ENOMEM, "out of memory");
  CLEANUP(profile_selector_free) struct profile_selector selector;
  int result = profile_selector_start(&selector, filter, profile_info(whole), PROFILE_TIMES_EXACT,
                                      *profile, error);
  profile_selector_set_source(&selector, whole);
  for (uint32_t i = 0, count = profile_sizes(whole).samples; result == 0 && i < count; i++)
    profile_selector_add(&selector, profile_timed_sample(whole, i));
  const struct wait_table *waits = profile_waits(whole);
  for (size_t i = 0; result == 0 && i < waits->count; i++)
    profile_selector_add_wait(&selector, &waits->rows[i]);
  profile_count_dropped_waits(*profile, waits->dropped);
  profile_selector_finish(&selector);
  return result;
}
