#include "profile/profile.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/text.h"
#include <assert.h>
#include <string.h>

// Rows are the interners' own keys. Their text is interned first, so equal text is an equal
// pointer.
struct profile {
  struct interner texts, mappings, functions, locations, threads;
  struct sample_table table;
  struct profile_info info;
  struct profile_sample sums;
  const char *last_state;
  struct buffer scratch;
  struct heap_rows heap;
  bool failed, has_heap;
};

struct location_row {
  uint64_t address, mapping;
  struct profile_line lines[];
};

struct profile *profile_new(void) {
  struct profile *profile = calloc(1, sizeof *profile);
  if (profile)
    profile_set_info(profile, &(struct profile_info){0});
  return profile;
}

void profile_free(struct profile *profile) {
  if (!profile)
    return;
  interner_free(&profile->texts);
  interner_free(&profile->mappings);
  interner_free(&profile->functions);
  interner_free(&profile->locations);
  interner_free(&profile->threads);
  sample_table_clear(&profile->table);
  buffer_free(&profile->scratch);
  free(profile->heap.rows);
  free(profile);
}

bool profile_failed(const struct profile *profile) {
  return profile->failed;
}

void profile_fail(struct profile *profile) {
  profile->failed = true;
}

static const char *add_text(struct profile *profile, const char *text) {
  static const char empty[] = "";
  if (!text || !*text)
    return empty;
  char copy[LIMIT_PROFILE_TEXT_BYTES + 1];
  size_t length = strnlen(text, sizeof copy);
  memcpy(copy, text, length);
  if (length == sizeof copy) {
    length -= sizeof "...";
    for (int i = 0; i < 3 && (copy[length] & 0xc0) == 0x80; i++)
      length--;
    memcpy(copy + length, "...", sizeof "...");
  } else {
    copy[length] = 0;
  }
  text_make_printable(copy);
  const char *stored = interner_text(&profile->texts, copy);
  profile->failed |= !stored;
  return stored ? stored : empty;
}

static uint32_t add_row(struct profile *profile, struct interner *table, const void *row,
                        size_t size) {
  uint32_t index = 0;
  profile->failed = profile->failed || interner_add(table, row, size, &index) < 0;
  return index;
}

void profile_set_info(struct profile *profile, const struct profile_info *info) {
  struct profile_info copy = *info;
  copy.title = add_text(profile, info->title);
  copy.quality = add_text(profile, info->quality);
  copy.time_name = add_text(profile, info->time_name);
  copy.event_name = add_text(profile, info->event_name);
  copy.host = add_text(profile, info->host);
  bool is_named = info->count_name && *info->count_name;
  copy.count_name = is_named ? add_text(profile, info->count_name) : "samples";
  copy.count_unit = is_named ? add_text(profile, info->count_unit) : "count";
  copy.was_folded |= profile->info.was_folded;
  profile->info = copy;
  profile->table.slot_ns = copy.slot_ns;
}

uint32_t profile_add_mapping(struct profile *profile, const struct profile_mapping *mapping) {
  struct profile_mapping row;
  memset(&row, 0, sizeof row); // its padding is part of the key
  row.path = add_text(profile, mapping->path);
  row.build_id = add_text(profile, mapping->build_id);
  row.start = mapping->start;
  row.limit = mapping->limit;
  row.offset = mapping->offset;
  row.code = mapping->code;
  return add_row(profile, &profile->mappings, &row, sizeof row);
}

uint32_t profile_add_function(struct profile *profile, const struct profile_function *function) {
  struct profile_function row = {.name = add_text(profile, function->name)};
  row.system_name = add_text(profile, function->system_name);
  row.file = add_text(profile, function->file);
  return add_row(profile, &profile->functions, &row, sizeof row);
}

uint32_t profile_add_location(struct profile *profile, const struct profile_location *location) {
  assert(location->line_count > 0);
  struct location_row head = {.address = location->address, .mapping = location->mapping};
  struct buffer *row = &profile->scratch;
  buffer_clear(row);
  buffer_append(row, &head, sizeof head);
  buffer_append(row, location->lines, location->line_count * sizeof *location->lines);
  profile->failed |= row->failed;
  return add_row(profile, &profile->locations, row->data, row->size);
}

uint32_t profile_add_stack(struct profile *profile, uint32_t caller, uint32_t location) {
  assert(profile->failed || caller == PROFILE_NONE || caller < profile->table.stack_count);
  uint32_t stack = 0;
  profile->failed =
      profile->failed || sample_table_add_stack(&profile->table, caller, location, &stack) < 0;
  return stack;
}

bool profile_name_is_marker(const char *name) {
  return name[0] == '[' &&
         (strcmp(name, PROFILE_TRUNCATED_NAME) == 0 || strcmp(name, PROFILE_RARE_NAME) == 0 ||
          strcmp(name, PROFILE_FIRST_TOUCH_NAME) == 0);
}

uint32_t profile_add_marker(struct profile *profile, const char *name) {
  struct profile_line line = {
      profile_add_function(profile, &(struct profile_function){name, name})};
  return profile_add_location(profile, &(struct profile_location){PROFILE_NONE, 0, &line, 1});
}

uint32_t profile_add_thread(struct profile *profile, const struct profile_thread *thread) {
  struct profile_thread row = {add_text(profile, thread->comm), thread->pid, thread->tid};
  row.cgroup = add_text(profile, thread->cgroup);
  row.container_id = add_text(profile, thread->container_id);
  row.unit = add_text(profile, thread->unit);
  return add_row(profile, &profile->threads, &row, sizeof row);
}

// Returns the row as the table is to have it.
static struct profile_sample admit_sample(struct profile *profile, struct profile_sample sample) {
  if (!sample.state || !profile->last_state || strcmp(sample.state, profile->last_state) != 0)
    profile->last_state = add_text(profile, sample.state);
  sample.state = profile->last_state;
  profile_sample_add_values(&profile->sums, &sample);
  return sample;
}

void profile_add_sample(struct profile *profile, const struct profile_sample *sample) {
  struct profile_sample row = admit_sample(profile, *sample);
  profile->failed = profile->failed || sample_table_add(&profile->table, &row) < 0;
}

void profile_keep_times(struct profile *profile, enum profile_times times) {
  sample_table_keep_times(&profile->table, times);
  profile->info.slot_ns = profile->table.slot_ns;
}

enum profile_times profile_kept_times(const struct profile *profile) {
  return profile->table.is_coarse ? PROFILE_TIMES_COARSE
         : profile->table.slot_ns ? PROFILE_TIMES_EXACT
                                  : PROFILE_TIMES_NONE;
}

void profile_add_timed(struct profile *profile, struct timed_sample timed) {
  timed.sample = admit_sample(profile, timed.sample);
  profile->failed = profile->failed || sample_table_add_timed(&profile->table, &timed) < 0;
  profile->info.slot_ns = profile->table.slot_ns;
}

struct timed_sample profile_timed_sample(const struct profile *profile, uint32_t index) {
  const struct profile_info *info = &profile->info;
  struct timed_sample timed = {*profile_sample(profile, index)};
  if (__builtin_mul_overflow(timed.sample.slot, info->slot_ns, &timed.at_ns))
    timed.at_ns = UINT64_MAX;
  timed.is_span =
      info->slot_ns && timed.sample.time_ns > info->slot_ns && strcmp(info->time_name, "wall") == 0;
  return timed;
}

void profile_add_wait(struct profile *profile, const struct profile_wait *wait) {
  if (profile->info.slot_ns)
    profile->failed = profile->failed || wait_table_add(&profile->table.waits, wait) < 0;
}

void profile_count_dropped_waits(struct profile *profile, uint64_t count) {
  profile->table.waits.dropped += count;
}

const struct wait_table *profile_waits(const struct profile *profile) {
  return &profile->table.waits;
}

void profile_keep_heap_rows(struct profile *profile) {
  profile->has_heap = true;
}

void profile_add_heap_row(struct profile *profile, const struct profile_sample *row) {
  struct heap_rows *heap = &profile->heap;
  if (ARRAY_RESERVE(heap->rows, heap->capacity, heap->count + 1) < 0) {
    profile->failed = true;
    return;
  }
  heap->rows[heap->count] = *row;
  heap->rows[heap->count++].state = add_text(profile, row->state);
}

const struct heap_rows *profile_heap_rows(const struct profile *profile) {
  return profile->has_heap ? &profile->heap : NULL;
}

void profile_fold(struct profile *profile) {
  profile->has_heap = false;
  profile->info.was_folded = true;
  struct fold_markers markers = {profile_add_marker(profile, PROFILE_RARE_NAME)};
  markers.thread = profile_add_thread(profile, &(struct profile_thread){PROFILE_RARE_THREAD_NAME});
  profile->failed = profile->failed || sample_table_fold(&profile->table, markers) < 0;
  profile->info.slot_ns = profile->table.slot_ns;
}

bool profile_fold_if_full(struct profile *profile) {
  bool is_full = sample_table_is_full(&profile->table);
  if (is_full)
    profile_fold(profile);
  return is_full;
}

void profile_drop_times(struct profile *profile) {
  if (profile->info.slot_ns && sample_table_merge_slots(&profile->table, UINT64_MAX) < 0)
    profile->failed = true;
  profile_keep_times(profile, PROFILE_TIMES_NONE);
  wait_table_clear(&profile->table.waits);
}

void profile_set_counts(struct profile *profile,
                        uint64_t (*count_of)(const struct profile_sample *sample)) {
  profile->sums = (struct profile_sample){0};
  for (size_t i = 0; i < profile->table.row_count; i++) {
    profile->table.rows[i].count = count_of(&profile->table.rows[i]);
    profile_sample_add_values(&profile->sums, &profile->table.rows[i]);
  }
}

uint64_t profile_count_in_millionths(const struct profile_sample *sample) {
  return MIN(sample->count, UINT64_MAX / PROFILE_FRACTION_SCALE) * PROFILE_FRACTION_SCALE;
}

void profile_weigh_by_time(struct profile *profile) {
  if (*profile->info.time_name && !*profile->info.event_name)
    sample_table_weigh_by_time(&profile->table);
}

struct profile_sizes profile_sizes(const struct profile *profile) {
  return (struct profile_sizes){
      .mappings = (uint32_t)profile->mappings.count,
      .functions = (uint32_t)profile->functions.count,
      .locations = (uint32_t)profile->locations.count,
      .stacks = (uint32_t)profile->table.stack_count,
      .threads = (uint32_t)profile->threads.count,
      .samples = (uint32_t)profile->table.row_count,
  };
}

const struct profile_info *profile_info(const struct profile *profile) {
  return &profile->info;
}

const struct profile_mapping *profile_mapping(const struct profile *profile, uint32_t index) {
  return interner_key(&profile->mappings, index);
}

const struct profile_function *profile_function(const struct profile *profile, uint32_t index) {
  return interner_key(&profile->functions, index);
}

struct profile_location profile_location(const struct profile *profile, uint32_t index) {
  const struct location_row *row = interner_key(&profile->locations, index);
  size_t lines_size = interner_key_size(&profile->locations, index) - sizeof *row;
  return (struct profile_location){(uint32_t)row->mapping, row->address, row->lines,
                                   lines_size / sizeof *row->lines};
}

struct profile_stack profile_stack(const struct profile *profile, uint32_t index) {
  assert(index < profile->table.stack_count);
  const struct stack_node *node = &profile->table.stacks[index];
  return (struct profile_stack){node->caller, node->location};
}

const struct profile_thread *profile_thread(const struct profile *profile, uint32_t index) {
  return interner_key(&profile->threads, index);
}

const struct profile_sample *profile_sample(const struct profile *profile, uint32_t index) {
  assert(index < profile->table.row_count);
  return &profile->table.rows[index];
}

uint64_t profile_total(const struct profile *profile) {
  return profile->sums.count;
}

bool profile_counts_samples(const struct profile *profile) {
  return strcmp(profile->info.count_name, "samples") == 0;
}

uint64_t profile_weight(const struct profile *profile, const struct profile_sample *sample) {
  return *profile->info.event_name ? sample->events : sample->count;
}

const struct profile_sample *profile_sums(const struct profile *profile) {
  return &profile->sums;
}

uint32_t profile_weight_scale(const struct profile *profile) {
  return strcmp(profile->info.count_unit, PROFILE_FRACTION_UNIT) == 0 ? PROFILE_FRACTION_SCALE : 1;
}
