#include "profile/heap_profile.h"

#include "profile/copier.h"
#include <errno.h>
#include <string.h>

const char *heap_value_name(enum heap_value value) {
  static const char *const names[] = {"alloc_objects", "alloc_space", "inuse_objects",
                                      "inuse_space"};
  return names[value];
}

static bool is_of_bytes(enum heap_value value) {
  return value == HEAP_ALLOC_SPACE || value == HEAP_INUSE_SPACE;
}

const char *heap_value_unit(enum heap_value value) {
  return is_of_bytes(value) ? "bytes" : "count";
}

int heap_value_parse(const char *name, enum heap_value *value, struct error *error) {
  for (*value = 0; *value < HEAP_VALUES; ++*value)
    if (name ? strcasecmp(name, heap_value_name(*value)) == 0 : *value == HEAP_INUSE_SPACE)
      return 0;
  return ERROR(error, -ENOENT,
               "memory has no value \"%s\", only inuse_space, inuse_objects, alloc_space and "
               "alloc_objects",
               name);
}

uint64_t heap_value_of(const struct profile_sample *row, enum heap_value value) {
  bool counts = strcmp(row->state, HEAP_STATE_HELD) == 0 ||
                (value < HEAP_INUSE_OBJECTS && strcmp(row->state, HEAP_STATE_ALLOCATED) == 0);
  return !counts ? 0 : is_of_bytes(value) ? row->count : row->events;
}

bool profile_is_whole_heap(const struct profile *profile) {
  return strcmp(profile_info(profile)->count_name, HEAP_COUNT_NAME) == 0;
}

static struct profile *profile_like(const struct profile *profile, const char *name,
                                    const char *unit) {
  struct profile *like = profile_new();
  struct profile_info info = *profile_info(profile);
  info.count_name = name;
  info.count_unit = unit;
  if (like) {
    profile_keep_times(like, profile_kept_times(profile));
    profile_set_info(like, &info);
  }
  return like;
}

int profile_choose_heap_value(struct profile **profile, enum heap_value value) {
  AUTO_PROFILE struct profile *chosen =
      profile_like(*profile, heap_value_name(value), heap_value_unit(value));
  if (!chosen)
    return -ENOMEM;
  AUTO_PROFILE_COPIER struct profile_copier copier = {*profile, chosen};
  profile_keep_heap_rows(chosen);
  for (uint32_t i = 0, count = profile_sizes(*profile).samples; i < count; i++) {
    struct profile_sample row = *profile_sample(*profile, i);
    profile_copier_translate(&copier, &row);
    profile_add_heap_row(chosen, &row);
    struct profile_sample shown = {.thread = row.thread,
                                   .stack = row.stack,
                                   .count = heap_value_of(&row, value),
                                   .slot = row.slot};
    if (shown.count)
      profile_add_sample(chosen, &shown);
  }
  if (profile_failed(chosen))
    return -ENOMEM;
  struct profile *whole = *profile;
  *profile = chosen;
  chosen = whole;
  return 0;
}

struct profile *profile_whole_heap(const struct profile *profile) {
  AUTO_PROFILE_COPIER struct profile_copier copier = {
      profile, profile_like(profile, HEAP_COUNT_NAME, "bytes")};
  const struct heap_rows *heap = profile_heap_rows(profile);
  for (size_t i = 0; copier.to && i < heap->count; i++) {
    struct profile_sample row = heap->rows[i];
    profile_copier_translate(&copier, &row);
    profile_add_sample(copier.to, &row);
  }
  if (copier.to && !profile_failed(copier.to))
    return copier.to;
  profile_free(copier.to);
  return NULL;
}
