#include "backends/debug/watcher.h"

#include "backends/debug/breakpoints.h"
#include "backends/debug/events.h"
#include "backends/debug/image_scan.h"
#include "backends/debug/invocation.h"
#include "backends/debug/launched.h"
#include "base/text.h"
#include "proto/record.h"
#include <errno.h>

// Limit: sessions on one process. Past it: refused.
#define LIMIT_DEBUG_WATCHERS 32U

struct watcher *watcher_find(struct debuggee *debuggee, const struct sonde_session *session) {
  if (!debuggee)
    return NULL;
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    if (!watcher->is_detaching && debug_host->call_session(watcher->call) == session)
      return watcher;
  return NULL;
}

static void watcher_free(struct watcher *watcher) {
  list_remove(&watcher->link);
  TABLE_FOR_EACH (entry, &watcher->grants) {
    struct grant *grant = entry->value;
    module_unref(grant->module);
    free(grant);
  }
  table_free(&watcher->grants);
  buffer_free(&watcher->backlog);
  free(watcher);
}

static void watcher_writable(void *context) {
  struct watcher *watcher = context;
  events_flush(watcher);
  if (watcher->debuggee) {
    launched_wake(watcher->debuggee->launched);
  } else if (watcher->backlog.failed) {
    debug_host->fail(watcher->call, -ENOMEM, "the agent ran out of memory for events");
    watcher_free(watcher);
  } else if (!watcher->backlog.size) {
    debug_host->stream_end(watcher->call, &watcher->end);
    watcher_free(watcher);
  }
}

static void watcher_cancelled(void *context) {
  struct watcher *watcher = context;
  if (watcher->debuggee && !watcher->is_detaching) {
    launched_abandon(watcher);
    watcher_detach(watcher);
  }
}

void watchers_run_out_of_memory(struct debuggee *debuggee) {
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    watcher->backlog.failed = true;
  debuggee_wake(debuggee);
}

void watchers_drop_stalled(struct debuggee *debuggee) {
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    if (watcher->backlog.failed)
      watcher_cancelled(watcher);
}

int watcher_new(struct debuggee *debuggee, struct sonde_call *call,
                const sonde_DebugAttach *options, struct watcher **made, struct error *error) {
  static const struct sonde_call_observer observer = {watcher_cancelled, watcher_writable};
  _Static_assert(LIMIT_DEBUG_WATCHERS == 32, "each has a bit");
  struct sonde_session *session = debug_host->call_session(call);
  if (watcher_find(debuggee, session))
    return ERROR(error, -EEXIST, "this session is already attached to process %u", debuggee->pid);
  uint32_t taken = 0;
  for (EACH(struct watcher, other, &debuggee->watchers))
    taken |= other->bit;
  if (taken == UINT32_MAX)
    return ERROR(error, -ENOSPC, "process %u already has %u sessions attached, the limit",
                 debuggee->pid, LIMIT_DEBUG_WATCHERS);
  struct watcher *watcher = calloc(1, sizeof *watcher);
  if (!watcher)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  watcher->debuggee = debuggee;
  watcher->call = call;
  watcher->options = *options;
  watcher->bit = ~taken & (taken + 1);
  list_append(&debuggee->watchers, &watcher->link);
  debug_host->observe(call, &observer, watcher);
  *made = watcher;
  return 0;
}

void watchers_check_ready(struct debuggee *debuggee) {
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    if (!watcher->is_ready && !watcher->is_detaching)
      return;
  debuggee->is_held = false;
}

void watcher_detach(struct watcher *watcher) {
  struct debuggee *debuggee = watcher->debuggee;
  watcher->is_detaching = true;
  for (EACH(struct task, task, &debuggee->tasks))
    if (task->watcher == watcher)
      task->watcher = NULL;
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints))
    if (breakpoint->owner == watcher->bit)
      breakpoint_remove(debuggee, breakpoint);
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    thread->holders &= ~watcher->bit;
    if (thread->step.owner == watcher->bit)
      invocation_cancel_step(thread);
  }
  watchers_check_ready(debuggee);
  debuggee_wake(debuggee);
  for (EACH(struct watcher, other, &debuggee->watchers))
    if (!other->is_detaching)
      return;
  debuggee->phase = DEBUGGEE_DETACHING;
  breakpoints_remove_all(debuggee);
  images_clear(debuggee);
}

void watcher_fail(struct watcher *watcher, int result, const struct error *error) {
  watcher_detach(watcher);
  launched_forget_watcher(watcher);
  if (watcher->detach_call)
    debug_host->reply(watcher->detach_call, NULL);
  debug_host->fail(watcher->call, result, "%s", error->message);
  watcher_free(watcher);
}

static void watcher_send_initial_state(struct watcher *watcher) {
  struct debuggee *debuggee = watcher->debuggee;
  struct buffer *out = &watcher->backlog;
  sonde_DebugContext context;
  debuggee_describe(debuggee, &context);
  proc_comm_read(debuggee->pid, context.name, sizeof context.name);
  text_make_printable(context.name);
  debug_host->reply(watcher->call, &context);
  watcher->has_initial_state = true;
  record_append_message(out, sonde_DebugRecord_DEBUG_RECORD_CONTEXT_REGISTERED,
                        sonde_DebugContext_fields, &context);
  for (EACH(struct image, image, &debuggee->images)) {
    sonde_DebugModule module;
    image_describe(debuggee, image, &module);
    events_grant_to(watcher, image->module);
    record_append_message(out, sonde_DebugRecord_DEBUG_RECORD_MODULE_LOADED,
                          sonde_DebugModule_fields, &module);
  }
  sonde_DebugInvocation invocation = {0};
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    invocation.tid = thread->tid;
    if (thread->role == ROLE_THREAD)
      record_append_message(out, sonde_DebugRecord_DEBUG_RECORD_INVOCATION_REGISTERED,
                            sonde_DebugInvocation_fields, &invocation);
  }
  events_flush(watcher);
  launched_wake(debuggee->launched);
}

// Returns whether a thread has yet to stop.
static bool watcher_suspend_all(struct watcher *watcher) {
  bool is_any_running = false;
  watcher->has_suspended = true;
  for (EACH(struct invocation, thread, &watcher->debuggee->invocations))
    if (thread->role == ROLE_THREAD) {
      is_any_running |= !invocation_is_suspended(thread);
      thread->holders |= watcher->bit;
    }
  return is_any_running;
}

int watchers_send_initial_state(struct debuggee *debuggee) {
  for (EACH(struct watcher, watcher, &debuggee->watchers)) {
    if (watcher->has_initial_state || watcher->is_detaching)
      continue;
    if (watcher->options.suspend && !watcher->has_suspended && !debuggee->awaits_exec &&
        watcher_suspend_all(watcher))
      return -EAGAIN;
    watcher_send_initial_state(watcher);
  }
  return 0;
}

void watchers_finish_detach(struct debuggee *debuggee) {
  for (EACH(struct watcher, watcher, &debuggee->watchers)) {
    if (!watcher->is_detaching)
      continue;
    launched_forget_watcher(watcher);
    if (watcher->detach_call)
      debug_host->reply(watcher->detach_call, NULL);
    if (!watcher->has_initial_state) {
      debug_host->fail(watcher->call, watcher->end.has_exited ? -ESRCH : -ECANCELED,
                       "process %u has exited, or the call was cancelled", debuggee->pid);
      watcher_free(watcher);
      continue;
    }
    list_remove(&watcher->link);
    watcher->debuggee = NULL;
    events_append_missed(watcher);
    record_append_message(&watcher->backlog, sonde_DebugRecord_DEBUG_RECORD_CONTEXT_UNREGISTERED,
                          sonde_DebugEnd_fields, &watcher->end);
    watcher_writable(watcher);
  }
}
