#include "formats/page_waits.h"

#include "profile/meanwhile.h"

// Limit: waits in a page. Past it: the commonest stacks lose their shortest, which are counted.
#define LIMIT_PAGE_WAITS 100000U
// Limit: samples that a page ties to the waits that their thread ended. Past it: other waits use
// the timeline's slots.
#define LIMIT_PAGE_MEANWHILE_ROWS 200000U

struct writer {
  struct json_stream *json;
  const struct sample_totals *totals;
  struct wait_groups groups;
  struct meanwhile meanwhile;
  struct stack_frames frames;
  uint32_t *kept, count; // waits, by group and then longest first
  uint32_t *rows;        // by wait, its place in `kept` plus one
};

static void writer_free(struct writer *writer) {
  wait_groups_free(&writer->groups);
  meanwhile_free(&writer->meanwhile);
  stack_frames_free(&writer->frames);
  free(writer->kept);
  free(writer->rows);
}

static size_t count_up_to(const struct wait_groups *groups, uint32_t most) {
  size_t count = 0;
  for (uint32_t i = 0; i < groups->count; i++)
    count += MIN(groups->all[i].count, most);
  return count;
}

static void choose_waits(struct writer *writer) {
  const struct wait_groups *groups = &writer->groups;
  uint32_t most = 1;
  for (uint32_t step = 1U << 16; step; step /= 2)
    most += count_up_to(groups, most + step) <= LIMIT_PAGE_WAITS ? step : 0;
  for (uint32_t i = 0; i < groups->count; i++)
    for (uint32_t j = 0; j < MIN(groups->all[i].count, most) && writer->count < LIMIT_PAGE_WAITS;
         j++) {
      uint32_t wait = writer->kept[writer->count] = groups->members[groups->all[i].first + j];
      writer->rows[wait] = ++writer->count;
    }
}

static void put_numbers(struct json_stream *json, const uint64_t *numbers, size_t count) {
  for (size_t i = 0; i < count; i++)
    json_stream_number(json, NULL, numbers[i]);
}

static void put_waits(struct writer *writer) {
  const struct profile *profile = writer->groups.profile;
  const struct profile_info *info = profile_info(profile);
  const struct profile_wait *waits = writer->groups.waits;
  struct json_stream *json = writer->json;
  uint64_t first_ns = info->start_unix_ns;
  for (uint32_t i = 0; i < writer->count; i++)
    first_ns = MIN(first_ns, waits[writer->kept[i]].start_unix_ns);
  json_stream_number(json, "longer_than_ns", info->longer_than_ns);
  json_stream_raw(json, "has_wakers", info->has_wakers ? "true" : "false");
  json_stream_number(json, "lost_waits", info->lost_waits);
  json_stream_number(json, "thinned_waits", info->thinned_waits);
  json_stream_number(json, "dropped_waits",
                     profile_waits(profile)->dropped + count_up_to(&writer->groups, UINT32_MAX) -
                         writer->count);
  json_stream_number(json, "wait_lead_ns", info->start_unix_ns - first_ns);
  json_stream_open(json, "waits", '[');
  for (uint32_t i = 0; i < writer->count; i++) {
    const struct profile_wait *wait = &waits[writer->kept[i]];
    const uint64_t numbers[] = {wait->start_unix_ns - first_ns,
                                wait->duration_ns,
                                wait->runnable_ns,
                                wait->state,
                                wait->cause,
                                wait->flags};
    put_numbers(json, numbers, ARRAY_SIZE(numbers));
    const uint32_t indexes[] = {wait->thread, wait->stack, wait->waker_thread, wait->waker_stack};
    for (size_t j = 0; j < ARRAY_SIZE(indexes); j++)
      json_stream_index(json, indexes[j]);
  }
  json_stream_close(json, ']');
}

static void put_groups(struct writer *writer) {
  const struct wait_groups *groups = &writer->groups;
  struct json_stream *json = writer->json;
  json_stream_open(json, "wait_notes", '[');
  for (uint32_t i = 0; i < writer->count; i++) {
    const struct wait_note *note = &groups->notes[writer->kept[i]];
    const uint64_t numbers[] = {note->group, (writer->rows[note->origin] ?: i + 1) - 1,
                                note->was_idle, wait_groups_length(groups, writer->kept[i])};
    put_numbers(json, numbers, ARRAY_SIZE(numbers));
  }
  json_stream_close(json, ']');
  json_stream_open(json, "wait_groups", '[');
  for (const struct wait_group *group = groups->all;
       group < groups->all + groups->count && writer->rows[groups->members[group->first]];
       group++) {
    const uint64_t numbers[] = {group->class, writer->rows[groups->members[group->first]] - 1,
                                group->count, group->thread_count, group->total_ns};
    json_stream_text(json, NULL, wait_kind_phrase(group->kind));
    put_numbers(json, numbers, ARRAY_SIZE(numbers));
  }
  json_stream_close(json, ']');
  json_stream_open(json, "idle_samples", '[');
  for (uint32_t i = 0; i < writer->totals->count; i++)
    if (wait_groups_sample_is_idle(groups, &writer->totals->rows[i]))
      json_stream_number(json, NULL, i);
  json_stream_close(json, ']');
}

static void put_system_functions(struct writer *writer) {
  const struct profile *profile = writer->groups.profile;
  struct profile_sizes sizes = profile_sizes(profile);
  AUTO_FREE bool *is_read = calloc(sizes.stacks + (size_t)1, sizeof *is_read);
  AUTO_FREE bool *is_put = calloc(sizes.functions + (size_t)1, sizeof *is_put);
  writer->json->out->failed |= !is_read || !is_put;
  json_stream_open(writer->json, "system_functions", '[');
  for (uint32_t i = 0; is_read && is_put && i < 2 * writer->count; i++) {
    const struct profile_wait *wait = &writer->groups.waits[writer->kept[i / 2]];
    uint32_t stack = i % 2 ? wait->waker_stack : wait->stack;
    if (stack == PROFILE_NONE || is_read[stack])
      continue;
    is_read[stack] = true;
    stack_frames_read(&writer->frames, profile, stack);
    for (size_t j = 0; j < writer->frames.count; j++) {
      const struct stack_frame *frame = &writer->frames.all[j];
      if (!is_put[frame->function] && !stack_judge_is_own(writer->groups.judge, frame))
        json_stream_number(writer->json, NULL, frame->function);
      is_put[frame->function] = true;
    }
  }
  json_stream_close(writer->json, ']');
}

static int by_row(const void *left, const void *right) {
  const struct meanwhile_part *a = left, *b = right;
  return (a->row > b->row) - (a->row < b->row);
}

static void put_meanwhile(struct writer *writer) {
  struct meanwhile *meanwhile = &writer->meanwhile;
  meanwhile_init(meanwhile, &writer->groups);
  json_stream_open(writer->json, "meanwhile", '[');
  for (uint32_t i = 0, written = 0; i < writer->count && written < LIMIT_PAGE_MEANWHILE_ROWS; i++) {
    meanwhile->count = 0;
    meanwhile_add(meanwhile, &writer->groups.waits[writer->kept[i]]);
    struct meanwhile_part *parts = meanwhile->parts;
    if (!meanwhile->count)
      continue;
    for (size_t j = 0; j < meanwhile->count; j++)
      parts[j].row = writer->totals->row_of[parts[j].row];
    qsort(parts, meanwhile->count, sizeof *parts, by_row);
    for (size_t j = 0; j < meanwhile->count; written++) {
      uint64_t numbers[] = {i, parts[j].row, 0, 0};
      for (; j < meanwhile->count && parts[j].row == numbers[1]; j++) {
        numbers[2] += parts[j].count;
        numbers[3] += parts[j].time_ns;
      }
      put_numbers(writer->json, numbers, ARRAY_SIZE(numbers));
    }
  }
  json_stream_close(writer->json, ']');
}

void page_waits_write(struct json_stream *json, const struct profile *profile,
                      const struct sample_totals *totals) {
  size_t room = profile_waits(profile)->count + 1;
  CLEANUP(writer_free)
  struct writer writer = {json, totals, .kept = calloc(room, sizeof *writer.kept),
                          .rows = calloc(room, sizeof *writer.rows)};
  if (!writer.kept || !writer.rows || wait_groups_build(&writer.groups, profile, NULL) < 0) {
    json->out->failed = true;
    return;
  }
  choose_waits(&writer);
  put_waits(&writer);
  put_groups(&writer);
  put_system_functions(&writer);
  put_meanwhile(&writer);
  json->out->failed |= writer.frames.failed || writer.meanwhile.failed;
}
