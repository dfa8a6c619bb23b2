// Taking samples out of a capture that never ends, while keeping its memory bounded.
#pragma once

#include "capture/capture.h"

struct intake_limits {
  size_t loaded_modules, modules, functions; // see cli/top.c
};

// Zeroed, with `limits` set, is ready.
struct intake {
  struct intake_limits limits;
  unsigned restarts;
  uint64_t lost_before_restart;
};

// The samples since the last call, named. NULL when out of memory.
struct profile *intake_take(struct intake *intake, struct capture *capture);
// Over all restarts.
uint64_t intake_lost(const struct intake *intake, const struct capture *capture);
