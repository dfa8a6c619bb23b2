#include "formats/flat_profile.h"

#include "base/array.h"
#include "base/text.h"
#include "profile/wait_groups.h"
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
  free(flat->waits);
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

int flat_profile_add_marker(struct flat_profile *flat, const char *text, uint32_t *stack) {
  char name[128];
  snprintf(name, sizeof name, "[%.120s]", text);
  struct flat_function function = {interner_text(&flat->state_names, name), "", PROFILE_NONE,
                                   FRAME_STATE};
  return function.name ? add_call(flat, &function, 0, stack) : -ENOMEM;
}

static int add_state(struct flat_profile *flat, const char *state, uint32_t *stack) {
  return *state && strcmp(state, "running") != 0 ? flat_profile_add_marker(flat, state, stack) : 0;
}

static int by_thread_and_start(const void *left, const void *right) {
  const struct flat_wait *a = left, *b = right;
  return (a->wait->thread > b->wait->thread) - (a->wait->thread < b->wait->thread)
             ?: (a->from_ns > b->from_ns) - (a->from_ns < b->from_ns) ?: (a->wait > b->wait) - (a->wait < b->wait);
}

static int add_waits(struct flat_profile *flat, const uint32_t *stacks) {
  const struct profile_info *info = profile_info(flat->profile);
  const struct wait_table *table = profile_waits(flat->profile);
  CLEANUP(wait_groups_free) struct wait_groups groups = {0};
  if (!(flat->waits = calloc(table->count + 1, sizeof *flat->waits)) ||
      (table->count && wait_groups_build(&groups, flat->profile, NULL) < 0))
    return -ENOMEM;
  for (size_t i = 0; i < table->count; i++) {
    const struct profile_wait *wait = &table->rows[i];
    if (groups.notes[i].group == PROFILE_NONE)
      continue;
    char name[64];
    snprintf(name, sizeof name, "%s for %s", groups.notes[i].was_idle ? "idle, waiting" : "waiting",
             wait_kind_phrase(groups.notes[i].kind));
    struct time_range range = profile_wait_range(info, wait);
    struct flat_wait *added = &flat->waits[flat->wait_count++];
    *added = (struct flat_wait){wait,
                                interner_text(&flat->state_names, name),
                                range.from_ns,
                                range.to_ns,
                                range.to_ns + MIN(wait->runnable_ns, UINT64_MAX - range.to_ns),
                                profile_index_through(stacks, wait->stack),
                                profile_index_through(stacks, wait->waker_stack),
                                groups.notes[i].was_idle};
    if (!added->name)
      return -ENOMEM;
  }
  qsort(flat->waits, flat->wait_count, sizeof *flat->waits, by_thread_and_start);
  return 0;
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
    sample.stack = profile_index_through(stacks, sample.row->stack);
    result = add_state(flat, sample.row->state, &sample.stack);
    // The viewers take a sample with no stack for idle time.
    if (result == 0 && sample.stack == PROFILE_NONE)
      result = add_state(flat, "no stack", &sample.stack);
    if (profile_weight(profile, sample.row))
      flat->samples[flat->sample_count++] = sample;
  }
  if (result == 0)
    qsort(flat->samples, flat->sample_count, sizeof *flat->samples, by_thread_and_time);
  return result ?: add_waits(flat, stacks);
}

struct thread_label thread_label(const struct profile *profile, uint32_t index) {
  const struct profile_thread *thread = profile_thread(profile, index);
  struct thread_label label;
  snprintf(label.text, sizeof label.text, "%.*s (%u)",
           (int)text_prefix_size(*thread->comm ? thread->comm : "[unnamed]", 20),
           *thread->comm ? thread->comm : "[unnamed]", thread->tid);
  return label;
}

struct thread_label waker_label(const struct profile *profile, const struct profile_wait *wait) {
  if (wait->waker_thread != PROFILE_NONE)
    return thread_label(profile, wait->waker_thread);
  struct thread_label label;
  TEXT_COPY(label.text, wait_cause_name(wait->cause));
  return label;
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
