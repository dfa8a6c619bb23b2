// A debugged process, with its threads and the sessions that watch it.
//
// Wait statuses and requests only change what is recorded here; reconcile.h acts on it.
#pragma once

#include "backends/debug/cpu.h"
#include "backends/debug/sites.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/table.h"
#include "process/reaper.h"
#include "profile/tracker.h"
#include "proto/debug.pb.h"
#include "sonde/backend.h"

extern const struct sonde_host *debug_host;
// A tracer has one process at a time, or NULL.
extern struct debuggee *debuggee_current;

struct debuggee {
  uint32_t pid;
  enum {
    DEBUGGEE_ATTACHING,
    DEBUGGEE_ATTACHED,
    DEBUGGEE_DETACHING,
  } phase;
  struct sonde_job *job;
  reaper_handler *status_changed; // for each of its threads
  struct list watchers, tasks;

  struct list invocations;
  struct table by_tid;
  uint32_t thread_count;     // of the invocations, those that are the process's own
  bool watches_leader;       // with the reaper; this outlasts a main thread that exits early
  struct invocation *passer; // the one that is stepping over a breakpoint, alone
  int last_exit_status;
  bool awaits_exec, is_held;
  struct launched *launched; // NULL unless the agent started it

  struct {
    struct proc_ids threads;
    bool is_final; // this pass over the threads began with all stopped, and has found no other
    unsigned refusals;
    uint64_t start_ns;
  } attach;

  struct sites sites;
  struct list breakpoints;
  uint32_t breakpoint_count, last_breakpoint_id;
  struct cpu_watch watches[CPU_WATCH_SLOTS];
  int watch_failure; // why a thread did not take them

  struct list images;
  uint32_t last_image_serial;
  struct image_scan *scan; // NULL unless the mappings are being read
  struct code_map *code;   // what the last reading found
  bool is_stale, has_run_since_scan;
  int scan_failure; // why `images` may lack some, or 0
  uint64_t loader_bias, entry;
};

// A request that waits its turn. It runs only while the process is settled: every suspended
// thread has stopped, and modules and breakpoints are up to date.
struct task {
  struct list link;
  struct sonde_call *call;
  struct debuggee *debuggee;
  struct watcher *watcher; // NULL once the session has detached
  // Completes the call and returns 0, or returns a failure, or -EAGAIN to be run again.
  int (*run)(struct task *task, struct error *error);
  unsigned attempts; // before this one
  uint64_t progress; // for `run`
  _Alignas(8) char request[];
};

void debuggee_wake(struct debuggee *debuggee);
// Leaves out the name.
void debuggee_describe(const struct debuggee *debuggee, sonde_DebugContext *context);
// Any thread through which /proc shows the process.
uint32_t debuggee_live_tid(const struct debuggee *debuggee);

// For `for` loops over the lists above. The body may remove the current item, and no other.
#define EACH(type, item, head)                                                                     \
  type *item = CONTAINER_OF((head)->next, type, link), *item##_next;                               \
  &(item)->link != (head) && (item##_next = CONTAINER_OF((item)->link.next, type, link));          \
  (item) = item##_next
