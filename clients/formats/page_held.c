#include "formats/page_held.h"

#include "base/array.h"
#include "base/table.h"
#include "profile/heap_profile.h"
#include <stdio.h>
#include <string.h>

struct cell {
  uint32_t row, slot; // the row plus one
};

static uint64_t place_of(const struct profile_sample *sample) {
  return (uint64_t)sample->thread << 32 | sample->stack;
}

void page_held_write(struct json_stream *json, const struct profile *profile,
                     const struct sample_totals *totals, uint64_t slot_ns) {
  const struct heap_rows *heap = profile_heap_rows(profile);
  const struct profile_info *info = profile_info(profile);
  if (!heap || !slot_ns || strcmp(info->count_name, heap_value_name(HEAP_INUSE_SPACE)) != 0)
    return;
  CLEANUP(table_free) struct table rows = {0};
  CLEANUP(interner_free) struct interner cells = {0};
  AUTO_FREE double *changes = NULL;
  size_t capacity = 0;
  bool *failed = &json->out->failed;
  for (uintptr_t i = 0; i < totals->count; i++)
    *failed |= table_put(&rows, place_of(&totals->rows[i]), (void *)(i + 1)) < 0;
  for (const struct profile_sample *at = heap->rows; at && at < heap->rows + heap->count; at++) {
    struct cell cell = {(uint32_t)(uintptr_t)table_get(&rows, place_of(at)),
                        (uint32_t)(at->slot / (slot_ns / info->slot_ns))};
    size_t known = cells.count;
    uint32_t index;
    if (interner_add(&cells, &cell, sizeof cell, &index) < 0 ||
        ARRAY_RESERVE(changes, capacity, cells.count) < 0) {
      *failed = true;
      return;
    }
    changes[index] = (index == known ? 0 : changes[index]) +
                     (strcmp(at->state, HEAP_STATE_FREED) == 0 ? -1 : 1) * (double)at->count;
  }
  json_stream_open(json, "held", '[');
  for (uint32_t i = 0; changes && i < cells.count; i++) {
    const struct cell *cell = interner_key(&cells, i);
    char text[80];
    snprintf(text, sizeof text, "%d,%u,%.0f", (int)cell->row - 1, cell->slot, changes[i]);
    if (changes[i] != 0)
      json_stream_raw(json, NULL, text);
  }
  json_stream_close(json, ']');
}
