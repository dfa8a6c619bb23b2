#include "backends/recorder/history.h"

#include <errno.h>
#include <string.h>

enum {
  LEAST_GROWTH_BYTES = 4 * KIB
};

struct segment *segment_ref(struct segment *segment) {
  if (segment)
    segment->references++;
  return segment;
}

void segment_unref(struct segment *segment) {
  if (!segment || --segment->references)
    return;
  free(segment->data);
  free(segment);
}

void history_init(struct history *history, uint64_t next_sequence) {
  *history = (struct history){.next_sequence = next_sequence};
  list_init(&history->segments);
}

void history_free(struct history *history) {
  history_end_segment(history);
  while (history_drop_oldest(history))
    continue;
}

static struct segment *segment_at(const struct history *history, struct list *link) {
  return link == &history->segments ? NULL : CONTAINER_OF(link, struct segment, link);
}

struct segment *history_oldest(const struct history *history) {
  return segment_at(history, history->segments.next);
}

struct segment *history_newest(const struct history *history) {
  return segment_at(history, history->segments.previous);
}

struct segment *history_open_segment(const struct history *history) {
  struct segment *newest = history_newest(history);
  return newest && newest->is_open ? newest : NULL;
}

struct segment *history_after(const struct history *history, const struct segment *segment) {
  return segment_at(history, segment->link.next);
}

// From the end, where nearly every search ends.
struct segment *history_find(const struct history *history, uint64_t sequence) {
  struct segment *found = NULL;
  for (struct segment *at = history_newest(history); at && at->sequence >= sequence;
       at = segment_at(history, at->link.previous))
    found = at;
  return found;
}

static int segment_resize(struct history *history, struct segment *segment, size_t capacity) {
  uint8_t *data = realloc(segment->data, MAX(capacity, 1U));
  if (!data)
    return -ENOMEM;
  history->bytes += capacity - segment->capacity;
  segment->data = data;
  segment->capacity = capacity;
  return 0;
}

void history_end_segment(struct history *history) {
  struct segment *segment = history_open_segment(history);
  if (!segment)
    return;
  segment->is_open = false;
  segment_resize(history, segment, segment->size);
}

int history_begin_segment(struct history *history, uint64_t unix_ns) {
  history_end_segment(history);
  struct segment *segment = malloc(sizeof *segment);
  if (!segment)
    return -ENOMEM;
  *segment = (struct segment){.references = 1, history->next_sequence, unix_ns, unix_ns, true};
  // Even one that stays empty has somewhere to point.
  if (segment_resize(history, segment, 0) < 0) {
    segment_unref(segment);
    return -ENOMEM;
  }
  history->next_sequence++;
  list_append(&history->segments, &segment->link);
  history->bytes += sizeof *segment;
  return 0;
}

int history_append(struct history *history, const void *data, size_t size, uint64_t unix_ns) {
  struct segment *segment = history_open_segment(history);
  if (!segment ||
      (segment->size + size > segment->capacity &&
       segment_resize(history, segment, (segment->size + size) / 2 * 3 + LEAST_GROWTH_BYTES) < 0))
    return -ENOMEM;
  if (size)
    memcpy(segment->data + segment->size, data, size);
  segment->size += size;
  segment->last_unix_ns = MAX(segment->last_unix_ns, unix_ns);
  return 0;
}

bool history_drop_oldest(struct history *history) {
  struct segment *segment = history_oldest(history);
  if (!segment || segment->is_open)
    return false;
  list_remove(&segment->link);
  history->dropped_unix_ns = segment->last_unix_ns;
  history->bytes -= sizeof *segment + segment->capacity;
  segment_unref(segment);
  return true;
}
