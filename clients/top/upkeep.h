// Taking samples out of a capture that never ends, while keeping its memory bounded.
#pragma once

#include "capture/capture.h"

struct upkeep_limits {
  size_t table_rows, loaded_modules, modules; // see bounds.h
};

// Zeroed, with `limits` set, is ready.
struct upkeep {
  struct upkeep_limits limits;
  unsigned restarts;
  uint64_t lost_before_restart;
};

// The samples since the last call, named. NULL when out of memory.
struct profile *upkeep_take(struct upkeep *upkeep, struct capture *capture);
// Over all restarts.
uint64_t upkeep_lost(const struct upkeep *upkeep, const struct capture *capture);
