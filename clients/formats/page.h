// The HTML flame graph: the sources in page/, around every table of the profile as JSON.
// docs/outputs.md describes that JSON.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "profile/profile.h"

// Raised only for a change that older readers would misread. New keys do not need it.
#define PAGE_DATA_VERSION 1

// Each table is one flat array, with this many values to a row.
enum {
  PAGE_MAPPING_COLUMNS = 6,  // path, build id, start, limit, offset, code
  PAGE_FUNCTION_COLUMNS = 3, // name, system name, file
  PAGE_LOCATION_COLUMNS = 3, // mapping, address, how many rows of "lines" are its own
  PAGE_LINE_COLUMNS = 2,     // function, line
  PAGE_STACK_COLUMNS = 2,    // caller, location
  PAGE_THREAD_COLUMNS = 3,   // comm, pid, tid
  PAGE_GROUP_COLUMNS = 3,    // cgroup, container id, unit; a row for each thread, or no table
  PAGE_SAMPLE_COLUMNS = 6,   // thread, stack, state, count, time, events
};

int page_write(const struct profile *profile, const struct profile *old, struct buffer *out,
               struct error *error);
int page_read(struct profile *profile, const char *text, struct error *error);
