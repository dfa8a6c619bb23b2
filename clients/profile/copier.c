#include "profile/copier.h"

#include "base/array.h"
#include <string.h>

void profile_copier_clear(struct profile_copier *copier) {
  free(copier->mappings.ours);
  free(copier->functions.ours);
  free(copier->locations.ours);
  free(copier->stacks.ours);
  free(copier->threads.ours);
  free(copier->chain);
  free(copier->lines);
  *copier =
      (struct profile_copier){copier->from, copier->to, copier->add_location, copier->context};
}

static uint32_t copy_location(struct profile_copier *copier, uint32_t index) {
  if (copier->locations.ours[index])
    return copier->locations.ours[index] - 1;
  struct profile_location location = profile_location(copier->from, index);
  if (ARRAY_RESERVE(copier->lines, copier->line_capacity, location.line_count) < 0) {
    profile_fail(copier->to);
    return 0;
  }
  if (location.mapping != PROFILE_NONE) {
    uint32_t *mapping = &copier->mappings.ours[location.mapping];
    if (!*mapping)
      *mapping =
          profile_add_mapping(copier->to, profile_mapping(copier->from, location.mapping)) + 1;
    location.mapping = *mapping - 1;
  }
  for (size_t i = 0; i < location.line_count; i++) {
    struct profile_line line = location.lines[i];
    uint32_t *function = &copier->functions.ours[line.function];
    if (!*function)
      *function =
          profile_add_function(copier->to, profile_function(copier->from, line.function)) + 1;
    copier->lines[i] = (struct profile_line){*function - 1, line.line};
  }
  location.lines = copier->lines;
  uint32_t copy = copier->add_location
                      ? copier->add_location(copier->context, copier->to, &location)
                      : profile_add_location(copier->to, &location);
  copier->locations.ours[index] = copy + 1;
  return copy;
}

static uint32_t copy_stack(struct profile_copier *copier, uint32_t at) {
  size_t waiting = 0;
  for (; at != PROFILE_NONE && !copier->stacks.ours[at];
       at = profile_stack(copier->from, at).caller) {
    if (ARRAY_RESERVE(copier->chain, copier->chain_capacity, waiting + 1) < 0) {
      profile_fail(copier->to);
      return 0;
    }
    copier->chain[waiting++] = at;
  }
  uint32_t stack = at == PROFILE_NONE ? at : copier->stacks.ours[at] - 1;
  while (waiting--) {
    at = copier->chain[waiting];
    stack = profile_add_stack(copier->to, stack,
                              copy_location(copier, profile_stack(copier->from, at).location));
    copier->stacks.ours[at] = stack + 1;
  }
  return stack;
}

static bool cover_all(struct profile_copier *copier) {
  struct profile_sizes sizes = profile_sizes(copier->from);
  if (renumbering_cover(&copier->mappings, sizes.mappings) ||
      renumbering_cover(&copier->functions, sizes.functions) ||
      renumbering_cover(&copier->locations, sizes.locations) ||
      renumbering_cover(&copier->stacks, sizes.stacks) ||
      renumbering_cover(&copier->threads, sizes.threads))
    profile_fail(copier->to);
  return !profile_failed(copier->to);
}

void profile_copy_sample(struct profile_copier *copier, const struct profile_sample *sample,
                         const struct profile_thread *thread) {
  if (!cover_all(copier))
    return;
  struct profile_sample copy = *sample;
  copy.thread = profile_add_thread(copier->to, thread);
  copy.stack = copy_stack(copier, sample->stack);
  profile_add_sample(copier->to, &copy);
}

static uint32_t copy_thread(struct profile_copier *copier, uint32_t index) {
  if (index == PROFILE_NONE)
    return index;
  uint32_t *thread = &copier->threads.ours[index];
  if (!*thread)
    *thread = profile_add_thread(copier->to, profile_thread(copier->from, index)) + 1;
  return *thread - 1;
}

void profile_copier_translate(struct profile_copier *copier, struct profile_sample *sample) {
  if (!cover_all(copier))
    return;
  sample->thread = copy_thread(copier, sample->thread);
  sample->stack = copy_stack(copier, sample->stack);
}

void profile_copier_add(struct profile_copier *copier, struct timed_sample timed) {
  if (profile_fold_if_full(copier->to))
    copier->stacks.count = 0;
  profile_copier_translate(copier, &timed.sample);
  profile_add_timed(copier->to, timed);
}

void profile_copier_translate_wait(struct profile_copier *copier, struct profile_wait *wait) {
  if (!cover_all(copier))
    return;
  wait->thread = copy_thread(copier, wait->thread);
  wait->stack = copy_stack(copier, wait->stack);
  wait->waker_thread = copy_thread(copier, wait->waker_thread);
  wait->waker_stack = copy_stack(copier, wait->waker_stack);
}

void profile_copier_add_wait(struct profile_copier *copier, struct profile_wait wait) {
  if (!profile_info(copier->to)->slot_ns)
    return;
  if (profile_fold_if_full(copier->to))
    copier->stacks.count = 0;
  profile_copier_translate_wait(copier, &wait);
  profile_add_wait(copier->to, &wait);
}

void profile_copier_add_waits(struct profile_copier *copier) {
  const struct wait_table *waits = profile_waits(copier->from);
  for (size_t i = 0; i < waits->count; i++)
    profile_copier_add_wait(copier, waits->rows[i]);
  profile_count_dropped_waits(copier->to, waits->dropped);
}

struct profile *profile_copy(const struct profile *profile) {
  return profile_copy_through(profile, NULL, NULL);
}

struct profile *profile_copy_through(const struct profile *profile, location_adder *add,
                                     void *context) {
  AUTO_PROFILE_COPIER struct profile_copier copier = {profile, profile_new(), add, context};
  if (!copier.to)
    return NULL;
  profile_keep_times(copier.to, profile_kept_times(profile));
  profile_set_info(copier.to, profile_info(profile));
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++) {
    struct profile_sample sample = *profile_sample(profile, i);
    profile_copier_translate(&copier, &sample);
    profile_add_sample(copier.to, &sample);
  }
  profile_copier_add_waits(&copier);
  if (!profile_failed(copier.to))
    return copier.to;
  profile_free(copier.to);
  return NULL;
}
