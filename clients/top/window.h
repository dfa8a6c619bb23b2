// Each function's samples over the last few updates.
#pragma once

#include "base/buffer.h"
#include "profile/profile.h"

struct window_totals {
  uint64_t duration_ns, samples, lost;
  uint64_t weight; // what the shares are of
};

struct window_slice {
  struct window_totals totals;
  struct buffer functions;
};

// Zeroed, with `length` set, is empty.
struct window {
  size_t length; // in slices
  struct window_slice *slices;
  size_t next;
};

void window_free(struct window *window);
// Replaces the oldest slice. Returns 0 or -ENOMEM.
int window_add(struct window *window, const struct profile *profile, uint64_t duration_ns,
               uint64_t lost);

struct view_row {
  const char *name, *module;
  uint64_t self, total;
};

enum view_order {
  BY_SELF,
  BY_TOTAL,
};

// The sum of a window's slices at one moment. Zeroed is empty.
struct view {
  struct window_totals totals;
  struct view_row *rows;
  size_t count, capacity;
  struct interner names;
};

void view_free(struct view *view);
// Replaces what the view held. Returns 0 or -ENOMEM.
int view_take(struct view *view, const struct window *window);
void view_sort(struct view *view, enum view_order order);
