#include "profile/copier.h"

void profile_copier_init(struct profile_copier *copier, const struct profile *from,
                         struct profile *to) {
  struct profile_sizes sizes = profile_sizes(from);
  *copier = (struct profile_copier){from,
                                    to,
                                    calloc(sizes.mappings + 1, sizeof(uint32_t)),
                                    calloc(sizes.functions + 1, sizeof(uint32_t)),
                                    calloc(sizes.locations + 1, sizeof(uint32_t)),
                                    calloc(sizes.stacks + 1, sizeof(uint32_t)),
                                    calloc(sizes.stacks + 1, sizeof(uint32_t))};
  if (!copier->mappings || !copier->functions || !copier->locations || !copier->stacks ||
      !copier->pending)
    profile_fail(to);
}

void profile_copier_free(struct profile_copier *copier) {
  free(copier->mappings);
  free(copier->functions);
  free(copier->locations);
  free(copier->stacks);
  free(copier->pending);
}

static uint32_t copy_mapping(struct profile_copier *copier, uint32_t index) {
  if (index == PROFILE_NONE)
    return index;
  if (!copier->mappings[index])
    copier->mappings[index] =
        profile_add_mapping(copier->to, profile_mapping(copier->from, index)) + 1;
  return copier->mappings[index] - 1;
}

static uint32_t copy_function(struct profile_copier *copier, uint32_t index) {
  if (!copier->functions[index])
    copier->functions[index] =
        profile_add_function(copier->to, profile_function(copier->from, index)) + 1;
  return copier->functions[index] - 1;
}

static uint32_t copy_location(struct profile_copier *copier, uint32_t index) {
  if (copier->locations[index])
    return copier->locations[index] - 1;
  struct profile_location location = profile_location(copier->from, index);
  AUTO_FREE struct profile_line *lines = calloc(location.line_count, sizeof *lines);
  if (!lines) {
    profile_fail(copier->to);
    return 0;
  }
  for (size_t i = 0; i < location.line_count; i++) {
    lines[i] = location.lines[i];
    lines[i].function = copy_function(copier, lines[i].function);
  }
  location.lines = lines;
  location.mapping = copy_mapping(copier, location.mapping);
  copier->locations[index] = profile_add_location(copier->to, &location) + 1;
  return copier->locations[index] - 1;
}

static uint32_t copy_stack(struct profile_copier *copier, uint32_t index) {
  size_t pending = 0;
  for (; index != PROFILE_NONE && !copier->stacks[index];
       index = profile_stack(copier->from, index).caller)
    copier->pending[pending++] = index;
  uint32_t copy = index == PROFILE_NONE ? PROFILE_NONE : copier->stacks[index] - 1;
  while (pending-- > 0) {
    index = copier->pending[pending];
    copy = profile_add_stack(copier->to, copy,
                             copy_location(copier, profile_stack(copier->from, index).location));
    copier->stacks[index] = copy + 1;
  }
  return copy;
}

void profile_copy_sample(struct profile_copier *copier, const struct profile_sample *sample,
                         const struct profile_thread *thread) {
  if (profile_failed(copier->to))
    return;
  struct profile_sample copy = *sample;
  copy.stack = copy_stack(copier, sample->stack);
  copy.thread = profile_add_thread(copier->to, thread);
  profile_add_sample(copier->to, &copy);
}
