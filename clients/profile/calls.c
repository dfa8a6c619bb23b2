#include "profile/calls.h"

#include <errno.h>

void calls_free(struct calls *calls) {
  frame_resolver_free(&calls->resolver);
  free(calls->links);
}

int calls_build(struct calls *calls, struct call_frames *frames, const struct profile *profile,
                enum side side) {
  struct profile_sizes sizes = profile_sizes(profile);
  struct call_links *links = calloc(sizes.stacks + 1, sizeof *links);
  *calls = (struct calls){{frames, profile, side}, links};
  if (!links || profile_failed(profile))
    return -ENOMEM;
  for (uint32_t i = 0; i < sizes.samples; i++) {
    const struct profile_sample *sample = profile_sample(profile, i);
    uint64_t weight = profile_weight(profile, sample);
    if (!weight)
      continue;
    links[sample->stack + 1].weight += weight;
    frame_resolver_state(&calls->resolver, sample->state);
    calls_leaf(calls, sample);
  }
  for (uint32_t at = sizes.stacks; at && !calls->resolver.result; at--) {
    if (!links[at].weight)
      continue;
    struct profile_stack stack = profile_stack(profile, at - 1);
    struct call_links *caller = &links[stack.caller + 1];
    caller->weight += links[at].weight;
    links[at].sibling = caller->first_callee;
    caller->first_callee = at;
    frame_resolver_location(&calls->resolver, stack.location);
  }
  return calls->resolver.result;
}

static uint32_t innermost(struct calls *calls, uint32_t stack) {
  struct frame_run run = frame_resolver_location(
      &calls->resolver, profile_stack(calls->resolver.profile, stack).location);
  return run.count ? calls->resolver.runs[run.first + run.count - 1] : 0;
}

uint32_t calls_leaf(struct calls *calls, const struct profile_sample *sample) {
  return sample->stack == PROFILE_NONE ? frame_resolver_thread(&calls->resolver, sample->thread)
                                       : innermost(calls, sample->stack);
}

void calls_visit(struct calls *calls, void (*visit)(void *context, struct call call),
                 void *context) {
  bool is_leaving = false;
  for (uint32_t at = calls->links->first_callee; at;) {
    const struct call_links *links = &calls->links[at];
    struct profile_stack stack = profile_stack(calls->resolver.profile, at - 1);
    struct frame_run run = calls->resolver.locations[stack.location];
    uint32_t caller = stack.caller == PROFILE_NONE ? PROFILE_NONE : innermost(calls, stack.caller);
    for (uint32_t i = 0; i < run.count; i++) {
      uint32_t callee = calls->resolver.runs[run.first + i];
      visit(context, (struct call){caller, callee, links->weight, is_leaving});
      caller = callee;
    }
    uint32_t next = is_leaving ? links->sibling : links->first_callee;
    at = next ? next : is_leaving ? stack.caller + 1 : at;
    is_leaving = !next;
  }
}
