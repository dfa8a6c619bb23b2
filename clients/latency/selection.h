// Chooses the functions to time in each file that the agent announces, and has it probe them.
#pragma once

#include "capture/capture.h"
#include "latency/pattern.h"
#include "latency/timings.h"

// Limit: functions that timed ones jump to in other libraries, and such timed ones. Past it: their
// callers are learned from their calls.
#define LIMIT_LATENCY_TAIL_CALLEES 256U

struct wanted_function {
  struct pattern pattern;
  int caller; // for a tail callee or an import, the number of the function it is for; otherwise -1
  bool is_import;
  bool has_matched;
};

// Borrows the first two. The rest starts zeroed.
struct selection {
  struct capture *capture;
  struct timings *timings;
  uint32_t function_count; // for the request

  struct wanted_function *wanted; // the user's come first
  size_t wanted_count, wanted_capacity, pattern_count;
  struct selected_file *files;
  size_t file_count, file_capacity;
  bool is_full; // more functions match than can be timed
};

void selection_free(struct selection *selection);
// Before the capture starts. Returns 0 or -ENOMEM.
int selection_add_pattern(struct selection *selection, const char *text);
// After each step of the capture. What goes wrong with one file is logged.
int selection_update(struct selection *selection);
