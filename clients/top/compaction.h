// Taking samples out of a capture that never ends, while keeping its memory bounded.
#pragma once

#include "capture/capture.h"

struct compaction_limits {
  size_t table_rows, loaded_modules, modules; // see bounds.h
};

// Zeroed, with `limits` set, is ready.
struct compaction {
  struct compaction_limits limits;
  unsigned restarts;
  uint64_t lost_before_restart;
};

// The samples since the last call, named. NULL when out of memory.
struct profile *compaction_take(struct compaction *compaction, struct capture *capture);
// Over all restarts.
uint64_t compaction_lost(const struct compaction *compaction, const struct capture *capture);
