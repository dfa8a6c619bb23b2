// A recorder's history in memory: segments, oldest first, each a profile stream that needs no
// other. Only the newest can be open.
#pragma once

#include "base/list.h"

struct segment {
  struct list link;
  unsigned references;
  uint64_t sequence;
  uint64_t first_unix_ns, last_unix_ns;
  bool is_open;
  uint8_t *data;
  size_t size, capacity;
};

struct history {
  struct list segments;
  uint64_t next_sequence;
  uint64_t bytes;
  uint64_t dropped_unix_ns; // how far the segments that have been dropped reached
};

void history_init(struct history *history, uint64_t next_sequence);
void history_free(struct history *history);

// Each may be NULL.
struct segment *history_oldest(const struct history *history);
struct segment *history_newest(const struct history *history);
struct segment *history_open_segment(const struct history *history);
struct segment *history_after(const struct history *history, const struct segment *segment);
// The first whose sequence is at least this.
struct segment *history_find(const struct history *history, uint64_t sequence);

// Ends any open segment, and opens another. Both return 0 or -ENOMEM.
int history_begin_segment(struct history *history, uint64_t unix_ns);
int history_append(struct history *history, const void *data, size_t size, uint64_t unix_ns);
void history_end_segment(struct history *history);
// False if there is none, or only an open one.
bool history_drop_oldest(struct history *history);

// A reference keeps a segment that its history has dropped. Both accept NULL.
struct segment *segment_ref(struct segment *segment);
void segment_unref(struct segment *segment);
