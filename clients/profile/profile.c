#include "profile/profile.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/text.h"
#include <assert.h>
#include <string.h>

// Rows are the interners' own keys. Their text is interned first, so equal text is an equal
// pointer.
struct profile {
  struct interner texts, mappings, functions, locations, stacks, threads, sample_keys;
  struct profile_sample *samples;
  size_t sample_capacity;
  struct profile_info info;
  uint64_t total;
  struct buffer scratch;
  bool failed;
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
  interner_free(&profile->stacks);
  interner_free(&profile->threads);
  interner_free(&profile->sample_keys);
  buffer_free(&profile->scratch);
  free(profile->samples);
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
  profile->info = copy;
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
  assert(profile->failed || caller == PROFILE_NONE || caller < profile->stacks.count);
  struct profile_stack row = {caller, location};
  return add_row(profile, &profile->stacks, &row, sizeof row);
}

uint32_t profile_add_thread(struct profile *profile, const struct profile_thread *thread) {
  struct profile_thread row = {add_text(profile, thread->comm), thread->pid, thread->tid};
  row.cgroup = add_text(profile, thread->cgroup);
  row.container_id = add_text(profile, thread->container_id);
  row.unit = add_text(profile, thread->unit);
  return add_row(profile, &profile->threads, &row, sizeof row);
}

static void add_saturating(uint64_t *sum, uint64_t value) {
  if (__builtin_add_overflow(*sum, value, sum))
    *sum = UINT64_MAX;
}

void profile_sample_add_values(struct profile_sample *sum, const struct profile_sample *sample) {
  add_saturating(&sum->count, sample->count);
  add_saturating(&sum->time_ns, sample->time_ns);
  add_saturating(&sum->events, sample->events);
}

void profile_add_sample(struct profile *profile, const struct profile_sample *sample) {
  const char *state = add_text(profile, sample->state);
  uint64_t key[] = {(uint64_t)sample->thread << 32 | sample->stack, (uintptr_t)state, sample->slot};
  size_t known = profile->sample_keys.count;
  profile->failed |= ARRAY_RESERVE(profile->samples, profile->sample_capacity, known + 1) < 0;
  uint32_t index = add_row(profile, &profile->sample_keys, key, sizeof key);
  if (profile->failed)
    return;
  struct profile_sample *row = &profile->samples[index];
  if (index == known)
    *row = (struct profile_sample){sample->thread, sample->stack, state, .slot = sample->slot};
  profile_sample_add_values(row, sample);
  add_saturating(&profile->total, sample->count);
}

struct profile_sizes profile_sizes(const struct profile *profile) {
  return (struct profile_sizes){
      .mappings = (uint32_t)profile->mappings.count,
      .functions = (uint32_t)profile->functions.count,
      .locations = (uint32_t)profile->locations.count,
      .stacks = (uint32_t)profile->stacks.count,
      .threads = (uint32_t)profile->threads.count,
      .samples = (uint32_t)profile->sample_keys.count,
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
  return *(const struct profile_stack *)interner_key(&profile->stacks, index);
}

const struct profile_thread *profile_thread(const struct profile *profile, uint32_t index) {
  return interner_key(&profile->threads, index);
}

const struct profile_sample *profile_sample(const struct profile *profile, uint32_t index) {
  assert(index < profile->sample_keys.count);
  return &profile->samples[index];
}

uint64_t profile_total(const struct profile *profile) {
  return profile->total;
}

bool profile_counts_samples(const struct profile *profile) {
  return strcmp(profile->info.count_name, "samples") == 0;
}
