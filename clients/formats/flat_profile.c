#include "formats/flat_profile.h"

#include "base/array.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>

void flat_profile_free(struct flat_profile *flat) {
  free(flat->functions);
  interner_free(&flat->function_keys);
  interner_free(&flat->frames);
  interner_free(&flat->state_names);
  sample_table_clear(&flat->tree);
  free(flat->samples);
}

static int add_call(struct flat_profile *flat, const struct flat_function *function, uint32_t line,
                    uint32_t *stack) {
  struct flat_function_key key = {function->name, function->kind == FRAME_KERNEL};
  struct flat_frame frame = {.line = line};
  uint32_t index;
  int added = ARRAY_RESERVE(flat->functions, flat->function_capacity, flat->function_keys.count + 1)
                  ?: interner_add(&flat->function_keys, &key, sizeof key, &frame.function);
  if (added > 0)
    flat->functions[frame.function] = *function;
  // A line of another file would be shown in the wrong one.
  if (added >= 0 && flat->functions[frame.function].file != function->file)
    frame.line = 0;
  return added < 0 || interner_add(&flat->frames, &frame, sizeof frame, &index) < 0
             ? -ENOMEM
             : sample_table_add_stack(&flat->tree, *stack, index, stack);
}

static int add_location(struct flat_profile *flat, uint32_t index, bool keeps_lines,
                        uint32_t *stack) {
  struct profile_location location = profile_location(flat->profile, index);
  int result = 0;
  for (size_t i = location.line_count; result == 0 && i-- > 0;) {
    const struct profile_function *named =
        profile_function(flat->profile, location.lines[i].function);
    struct flat_function function = {
        named->name, named->file, location.mapping,
        call_frame_kind_of(flat->profile, location.mapping, named->name)};
    result = add_call(flat, &function, keeps_lines ? location.lines[i].line : 0, stack);
  }
  return result;
}

static int add_state(struct flat_profile *flat, const char *state, uint32_t *stack) {
  if (!*state || strcmp(state, "running") == 0)
    return 0;
  char name[64];
  snprintf(name, sizeof name, "[%.60s]", state);
  struct flat_function function = {interner_text(&flat->state_names, name), "", PROFILE_NONE,
                                   FRAME_STATE};
  return function.name ? add_call(flat, &function, 0, stack) : -ENOMEM;
}

static int by_thread_and_time(const void *left, const void *right) {
  const struct profile_sample *a = ((const struct flat_sample *)left)->row;
  const struct profile_sample *b = ((const struct flat_sample *)right)->row;
  return (a->thread > b->thread) - (a->thread < b->thread)
             ?: (a->slot > b->slot) - (a->slot < b->slot) ?: (a > b) - (a < b);
}

int flat_profile_build(struct flat_profile *flat, const struct profile *profile, bool keeps_lines) {
  struct profile_sizes sizes = profile_sizes(profile);
  AUTO_FREE uint32_t *stacks = calloc(sizes.stacks + 1, sizeof *stacks);
  flat->profile = profile;
  flat->samples = calloc(sizes.samples + 1, sizeof *flat->samples);
  int result = stacks && flat->samples ? 0 : -ENOMEM;
  for (uint32_t i = 0; result == 0 && i < sizes.stacks; i++) {
    struct profile_stack stack = profile_stack(profile, i);
    stacks[i] = stack.caller == PROFILE_NONE ? PROFILE_NONE : stacks[stack.caller];
    result = add_location(flat, stack.location, keeps_lines, &stacks[i]);
  }
  for (uint32_t i = 0; result == 0 && i < sizes.samples; i++) {
    struct flat_sample sample = {profile_sample(profile, i)};
    sample.stack = sample.row->stack == PROFILE_NONE ? PROFILE_NONE : stacks[sample.row->stack];
    result = add_state(flat, sample.row->state, &sample.stack);
    // The viewers take a sample with no stack for idle time.
    if (result == 0 && sample.stack == PROFILE_NONE)
      result = add_state(flat, "no stack", &sample.stack);
    if (profile_weight(profile, sample.row))
      flat->samples[flat->sample_count++] = sample;
  }
  if (result == 0)
    qsort(flat->samples, flat->sample_count, sizeof *flat->samples, by_thread_and_time);
  return result;
}

size_t flat_profile_thread_end(const struct flat_profile *flat, size_t first) {
  size_t end = first;
  while (end < flat->sample_count &&
         flat->samples[end].row->thread == flat->samples[first].row->thread)
    end++;
  return end;
}

uint64_t flat_profile_period_ns(const struct flat_profile *flat) {
  const struct profile_info *info = profile_info(flat->profile);
  const struct profile_sample *sums = profile_sums(flat->profile);
  return *info->time_name && !*info->event_name && sums->count ? sums->time_ns / sums->count : 0;
}

void flat_profile_put_info(const struct flat_profile *flat, struct json_stream *json) {
  const struct profile_info *info = profile_info(flat->profile);
  uint64_t period_ns = flat_profile_period_ns(flat);
  json_stream_open(json, "sonde", '{');
  json_stream_text(json, "title", info->title);
  json_stream_text(json, "quality", info->quality);
  json_stream_text(json, "time_name", period_ns ? info->time_name : "");
  json_stream_text(json, "count_name", *info->event_name ? info->event_name : info->count_name);
  json_stream_text(json, "count_unit", info->count_unit);
  json_stream_number(json, "period_ns", period_ns);
  json_stream_number(json, "start_unix_ns", info->start_unix_ns);
  json_stream_number(json, "duration_ns", info->duration_ns);
  json_stream_number(json, "slot_ns", info->slot_ns);
  json_stream_close(json, '}');
}
