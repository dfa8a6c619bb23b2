// One session's attachment to one process.
#pragma once

#include "backends/debug/debuggee.h"

// A module that a session has been told of.
struct grant {
  struct module *module;
  uint64_t inode; // of the file that the agent was given for it
};

struct watcher {
  struct list link;
  struct debuggee *debuggee; // NULL once only the rest of its stream is left to send
  struct sonde_call *call, *detach_call;
  struct table grants; // by tracer_module_id
  sonde_DebugAttach options;
  uint32_t bit; // its own among the watchers of the process
  bool has_suspended, has_initial_state, is_ready, is_detaching;
  struct buffer backlog;
  sonde_DebugMissed missed;
  sonde_DebugEnd end;
};

int watcher_new(struct debuggee *debuggee, struct sonde_call *call,
                const sonde_DebugAttach *options, struct watcher **made, struct error *error);
// Accepts a NULL debuggee. Leaves out a watcher that is detaching.
struct watcher *watcher_find(struct debuggee *debuggee, const struct sonde_session *session);

// Takes back the watcher's breakpoints, steps and suspensions. The last to leave starts the detach.
void watcher_detach(struct watcher *watcher);
// The same, and ends its call at once.
void watcher_fail(struct watcher *watcher, int result, const struct error *error);

// Answers the watchers that are new, and tells them what the process consists of. Returns 0 or
// -EAGAIN.
int watchers_send_initial_state(struct debuggee *debuggee);
// Ends the streams of those that are detaching.
void watchers_finish_detach(struct debuggee *debuggee);
// Lets a launched program go, if they are all ready.
void watchers_check_ready(struct debuggee *debuggee);

// Detaches those that have lost an event for lack of memory, and so might wait for it for ever.
void watchers_drop_stalled(struct debuggee *debuggee);
// Ends every session with that error, as if it had lost an event.
void watchers_run_out_of_memory(struct debuggee *debuggee);
