// Parses the kernel's records, in the layout that event.c asks for. Results point into the record.
#pragma once

#include "base/cursor.h"
#include "process/procfs.h"
#include "profile/sample.h"
#include <linux/perf_event.h>

struct perf_record {
  uint32_t type; // a PERF_RECORD_ value
  uint32_t pid, tid;
  union {
    struct {
      uint64_t event_id, period;
      bool is_inherited;  // taken by a thread's copy of the event
      uint64_t copy_size; // the room that the kernel set aside for the stack
      struct raw_sample raw;
    } sample;
    struct proc_mapping mapping;
    struct {
      const char *name;
      bool is_exec;
    } comm;
    struct {
      uint32_t pid, tid;
    } parent;
    struct {
      bool is_out, is_preempted;
    } context_switch;
    uint64_t lost;
  };
};

// `fixed_period` is 0 if samples carry their own. False for a malformed record.
bool perf_record_parse(struct cursor bytes, uint64_t fixed_period, struct perf_record *record);
