#include "profile/function_detail.h"

#include "base/array.h"
#include <errno.h>
#include <string.h>

void neighbours_free(struct neighbours *neighbours) {
  free(neighbours->callers);
  free(neighbours->callees);
}

static int heaviest_first(const void *left, const void *right) {
  const struct neighbour *a = left, *b = right;
  return (a->weight < b->weight) - (a->weight > b->weight)
             ?: strcmp(a->frame->name, b->frame->name);
}

// `all` has one for each frame. Returns how many have any weight.
static size_t keep_weighty(struct neighbour *all, const struct call_frames *frames) {
  size_t count = 0;
  for (uint32_t i = 0; i < frames->count; i++)
    if (all[i].weight)
      all[count++] = (struct neighbour){&frames->all[i], all[i].weight};
  qsort(all, count, sizeof *all, heaviest_first);
  return count;
}

struct neighbour_search {
  struct neighbours *found;
  uint32_t wanted;
  struct {
    uint32_t as_caller, as_callee;
  } * active;
};

static void count_call(void *context, struct call call) {
  const struct neighbour_search *search = context;
  if (call.callee == search->wanted && call.caller != PROFILE_NONE)
    call_count_once(call, &search->active[call.caller].as_caller,
                    &search->found->callers[call.caller].weight);
  if (call.caller == search->wanted)
    call_count_once(call, &search->active[call.callee].as_callee,
                    &search->found->callees[call.callee].weight);
}

static void count_states(const struct neighbour_search *search, struct calls *calls) {
  const struct profile *profile = calls->resolver.profile;
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++) {
    const struct profile_sample *sample = profile_sample(profile, i);
    uint64_t weight = profile_weight(profile, sample);
    uint32_t state = weight && calls_leaf(calls, sample) == search->wanted
                         ? frame_resolver_state(&calls->resolver, sample->state)
                         : PROFILE_NONE;
    if (state != PROFILE_NONE)
      search->found->callees[state].weight += weight;
  }
}

int neighbours_find(struct neighbours *neighbours, struct ranking *ranking,
                    const struct call_frame *frame) {
  const struct call_frames *frames = &ranking->frames;
  struct calls *calls = &ranking->calls[SIDE_NEW];
  struct neighbour_search search = {neighbours, (uint32_t)(frame - frames->all)};
  AUTO_FREE void *active = search.active = calloc(frames->count, sizeof *search.active);
  neighbours->callers = calloc(frames->count, sizeof *neighbours->callers);
  neighbours->callees = calloc(frames->count, sizeof *neighbours->callees);
  if (!active || !neighbours->callers || !neighbours->callees)
    return -ENOMEM;
  calls_visit(calls, count_call, &search);
  count_states(&search, calls);
  neighbours->caller_count = keep_weighty(neighbours->callers, frames);
  neighbours->callee_count = keep_weighty(neighbours->callees, frames);
  return calls->resolver.result;
}

void source_lines_free(struct source_lines *lines) {
  free(lines->all);
}

struct line_search {
  const struct profile *profile;
  struct source_lines *lines;
  bool *is_wanted;   // for each function
  uint32_t *nearest; // for each stack, the innermost one of it that has the function
  struct interner keys;
  uint32_t *counted; // for each line, the last sample that it was counted in, plus one
  size_t counted_capacity;
};

static void line_search_free(struct line_search *search) {
  free(search->is_wanted);
  free(search->nearest);
  interner_free(&search->keys);
  free(search->counted);
}

static bool has_function(const struct line_search *search, uint32_t index, bool in_kernel) {
  struct profile_location location = profile_location(search->profile, index);
  bool is_there = false;
  for (size_t i = 0; i < location.line_count; i++)
    is_there |= search->is_wanted[location.lines[i].function];
  return is_there && in_kernel == (location.mapping != PROFILE_NONE &&
                                   profile_mapping(search->profile, location.mapping)->code ==
                                       PROFILE_CODE_KERNEL);
}

static int count_line(struct line_search *search, struct profile_line line, uint32_t sample,
                      bool is_innermost) {
  struct source_lines *lines = search->lines;
  const char *file = line.line ? profile_function(search->profile, line.function)->file : "";
  const uint64_t key[] = {*file ? (uintptr_t)file : 0, line.line};
  uint32_t index;
  if (ARRAY_RESERVE(lines->all, lines->capacity, lines->count + 1) < 0 ||
      ARRAY_RESERVE(search->counted, search->counted_capacity, lines->count + 1) < 0 ||
      interner_add(&search->keys, key, sizeof key, &index) < 0)
    return -ENOMEM;
  if (index == lines->count) {
    lines->all[lines->count++] = (struct source_line){file, line.line};
    search->counted[index] = 0;
  }
  uint64_t weight = profile_weight(search->profile, profile_sample(search->profile, sample));
  lines->all[index].self += is_innermost ? weight : 0;
  lines->all[index].total += search->counted[index] == sample + 1 ? 0 : weight;
  search->counted[index] = sample + 1;
  return 0;
}

static int count_sample(struct line_search *search, uint32_t sample) {
  uint32_t leaf = profile_sample(search->profile, sample)->stack;
  int result = 0;
  for (uint32_t at = leaf; at != PROFILE_NONE && (at = search->nearest[at]) != PROFILE_NONE;) {
    struct profile_stack stack = profile_stack(search->profile, at);
    struct profile_location location = profile_location(search->profile, stack.location);
    for (size_t i = 0; result == 0 && i < location.line_count; i++)
      if (search->is_wanted[location.lines[i].function])
        result = count_line(search, location.lines[i], sample, at == leaf && i == 0);
    at = stack.caller;
  }
  return result;
}

static int in_source_order(const void *left, const void *right) {
  const struct source_line *a = left, *b = right;
  return strcmp(a->file, b->file) ?: (a->number > b->number) - (a->number < b->number);
}

int source_lines_find(struct source_lines *lines, const struct profile *profile,
                      const struct call_frame *frame) {
  struct profile_sizes sizes = profile_sizes(profile);
  CLEANUP(line_search_free)
  struct line_search search = {profile, lines, calloc(sizes.functions + 1, sizeof(bool)),
                               calloc(sizes.stacks + 1, sizeof(uint32_t))};
  if (!search.is_wanted || !search.nearest)
    return -ENOMEM;
  for (uint32_t i = 0; i < sizes.functions; i++)
    search.is_wanted[i] = strcmp(profile_function(profile, i)->name, frame->name) == 0;
  for (uint32_t i = 0; i < sizes.stacks; i++) {
    struct profile_stack stack = profile_stack(profile, i);
    search.nearest[i] = has_function(&search, stack.location, frame->kind == FRAME_KERNEL) ? i
                        : stack.caller == PROFILE_NONE ? PROFILE_NONE
                                                       : search.nearest[stack.caller];
  }
  int result = 0;
  for (uint32_t i = 0; result == 0 && i < sizes.samples; i++)
    result = count_sample(&search, i);
  if (lines->count)
    qsort(lines->all, lines->count, sizeof *lines->all, in_source_order);
  return result;
}
