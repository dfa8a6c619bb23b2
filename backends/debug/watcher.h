// One session's attachment to one process, and the stream of events that it gets.
#pragma once

#include "backends/debug/debuggee.h"
#include "modules/grants.h"

struct watcher {
  struct list link;
  struct debuggee *debuggee; // NULL once only the rest of its stream is left to send
  struct sonde_call *call, *detach_call;
  struct grants *grants;
  sonde_DebugAttach options;
  uint32_t bit; // its own among the watchers of the process
  bool has_suspended, is_welcomed, is_ready, is_leaving;
  struct buffer backlog;
  sonde_DebugMissed missed;
  sonde_DebugEnd end;
};

int watcher_new(struct debuggee *debuggee, struct sonde_call *call,
                const sonde_DebugAttach *options, struct watcher **made, struct error *error);
// Accepts a NULL debuggee. Leaves out a watcher that is leaving.
struct watcher *watcher_find(struct debuggee *debuggee, const struct sonde_session *session);

// Takes back the watcher's breakpoints, steps and suspensions. The last to leave starts the detach.
void watcher_leave(struct watcher *watcher);
// The same, and ends its call at once.
void watcher_fail(struct watcher *watcher, int result, const struct error *error);

// Answers the watchers that are new, and tells them what the process consists of. Returns 0 or
// -EAGAIN.
int watchers_welcome(struct debuggee *debuggee);
// Ends the streams of those that are leaving.
void watchers_dismiss(struct debuggee *debuggee);
// Lets a launched program go, if they are all ready.
void watchers_check_ready(struct debuggee *debuggee);

// A watcher with a full backlog misses the event, and is told so later.
void watchers_tell(struct debuggee *debuggee, sonde_DebugRecord record, const pb_msgdesc_t *type,
                   const void *message);
void watcher_tell_output(struct watcher *watcher, const void *bytes, size_t size);
// Lets them read the module's file.
void watchers_grant(struct debuggee *debuggee, struct module *module);
uint64_t watchers_missed_events(void);
// Makes those leave that have lost an event for lack of memory, and so might wait for it for ever.
void watchers_drop_deaf(struct debuggee *debuggee);
// Ends every session with that error, as if it had lost an event.
void watchers_run_out_of_memory(struct debuggee *debuggee);
