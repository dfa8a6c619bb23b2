#include "top/window.h"

#include "base/array.h"
#include "profile/ranking.h"
#include <errno.h>
#include <string.h>

// In a slice, each is followed by its key: the name and the module, both ending with a zero.
struct entry {
  uint64_t self, total, key_size;
};

void window_free(struct window *window) {
  for (size_t i = 0; window->slices && i < window->length; i++)
    buffer_free(&window->slices[i].functions);
  free(window->slices);
}

int window_add(struct window *window, const struct profile *profile, uint64_t duration_ns,
               uint64_t lost) {
  if (!window->slices)
    window->slices = calloc(window->length, sizeof *window->slices);
  AUTO_RANKING struct ranking ranking = {0};
  struct error error;
  if (!window->slices || ranking_build(&ranking, profile, NULL, &error) < 0)
    return -ENOMEM;
  struct window_slice *slice = &window->slices[window->next];
  window->next = (window->next + 1) % window->length;
  slice->totals =
      (struct window_totals){duration_ns, profile_total(profile), lost, ranking.total[SIDE_NEW]};
  buffer_clear(&slice->functions);
  for (size_t i = 0; i < ranking.count; i++) {
    const struct ranked_function *function = &ranking.functions[i];
    size_t name_size = strlen(function->frame->name) + 1;
    size_t module_size = strlen(function->frame->module) + 1;
    struct entry entry = {function->self[SIDE_NEW], function->total[SIDE_NEW],
                          name_size + module_size};
    buffer_append(&slice->functions, &entry, sizeof entry);
    buffer_append(&slice->functions, function->frame->name, name_size);
    buffer_append(&slice->functions, function->frame->module, module_size);
  }
  return slice->functions.failed ? -ENOMEM : 0;
}

void view_free(struct view *view) {
  free(view->rows);
  interner_free(&view->names);
  *view = (struct view){0};
}

static int view_add(struct view *view, const struct window_slice *slice) {
  view->totals.duration_ns += slice->totals.duration_ns;
  view->totals.samples += slice->totals.samples;
  view->totals.weight += slice->totals.weight;
  view->totals.lost += slice->totals.lost;
  struct entry entry;
  for (size_t at = 0; at < slice->functions.size; at += sizeof entry + entry.key_size) {
    memcpy(&entry, slice->functions.data + at, sizeof entry);
    uint32_t id;
    if (ARRAY_RESERVE(view->rows, view->capacity, view->count + 1) < 0 ||
        interner_add(&view->names, slice->functions.data + at + sizeof entry, entry.key_size, &id) <
            0)
      return -ENOMEM;
    const char *name = interner_key(&view->names, id);
    if (id == view->count)
      view->rows[view->count++] = (struct view_row){name, name + strlen(name) + 1};
    view->rows[id].self += entry.self;
    view->rows[id].total += entry.total;
  }
  return 0;
}

int view_take(struct view *view, const struct window *window) {
  view_free(view);
  int result = 0;
  for (size_t i = 0; result == 0 && window->slices && i < window->length; i++)
    result = view_add(view, &window->slices[i]);
  return result;
}

static int larger_first(uint64_t a, uint64_t b) {
  return (a < b) - (a > b);
}

static int compare_rows(const void *left, const void *right, void *order) {
  const struct view_row *a = left, *b = right;
  int by_self = larger_first(a->self, b->self), by_total = larger_first(a->total, b->total);
  int by_count =
      *(enum view_order *)order == BY_SELF ? 2 * by_self + by_total : 2 * by_total + by_self;
  return by_count ? by_count : strcmp(a->name, b->name);
}

void view_sort(struct view *view, enum view_order order) {
  if (view->count)
    qsort_r(view->rows, view->count, sizeof *view->rows, compare_rows, &order);
}
