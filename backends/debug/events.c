#include "backends/debug/events.h"

#include "backends/debug/tracer_host.h"
#include "proto/record.h"
#include "stream/pump.h"

// Limit: events that wait for a session. Past it: it gets `MISSED`.
#define LIMIT_DEBUG_BACKLOG_BYTES (1 * MIB)

static uint64_t missed_events;

uint64_t events_missed_count(void) {
  return missed_events;
}

void events_append_missed(struct watcher *watcher) {
  if (watcher->missed.events)
    record_append_message(&watcher->backlog, sonde_DebugRecord_DEBUG_RECORD_MISSED,
                          sonde_DebugMissed_fields, &watcher->missed);
  watcher->missed = (sonde_DebugMissed){0};
}

void events_flush(struct watcher *watcher) {
  if (stream_flush(debug_host, watcher->call, &watcher->backlog) && watcher->missed.events) {
    events_append_missed(watcher);
    stream_flush(debug_host, watcher->call, &watcher->backlog);
  }
  if (watcher->backlog.failed && watcher->debuggee)
    debuggee_wake(watcher->debuggee);
}

void events_send(struct debuggee *debuggee, sonde_DebugRecord record, const pb_msgdesc_t *type,
                 const void *message) {
  for (EACH(struct watcher, watcher, &debuggee->watchers)) {
    if (!watcher->has_initial_state || watcher->is_detaching)
      continue;
    // Once one is missed, so are all until the count has gone out, which keeps it in its place.
    if (watcher->missed.events || watcher->backlog.size >= LIMIT_DEBUG_BACKLOG_BYTES) {
      watcher->missed.events++;
      watcher->missed.stops += record == sonde_DebugRecord_DEBUG_RECORD_STOPPED;
      missed_events++;
    } else {
      record_append_message(&watcher->backlog, record, type, message);
      events_flush(watcher);
    }
  }
}

void events_send_output(struct watcher *watcher, const void *bytes, size_t size) {
  record_append(&watcher->backlog, sonde_DebugRecord_DEBUG_RECORD_OUTPUT, bytes, size);
  events_flush(watcher);
}

// A perf map can appear, or be replaced, after its module was granted.
void events_grant_to(struct watcher *watcher, struct module *module) {
  struct grant *grant = table_get(&watcher->grants, tracer_module_id(module));
  if (module->kind == sonde_ModuleKind_MODULE_JIT)
    module_refresh_jit(module);
  if (grant && grant->inode == module->file.identity.inode)
    return;
  if (!grant) {
    grant = malloc(sizeof *grant);
    if (!grant || table_put(&watcher->grants, tracer_module_id(module), grant) < 0) {
      free(grant);
      return;
    }
    grant->module = module_ref(module);
  }
  grant->inode = module->file.identity.inode;
  tracer_grant_module(watcher->call, module);
}

void events_grant(struct debuggee *debuggee, struct module *module) {
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    events_grant_to(watcher, module);
}
