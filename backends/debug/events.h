// The stream of events that each attached session gets.
#pragma once

#include "backends/debug/watcher.h"

// A watcher with a full backlog misses the event, and is told so later.
void events_send(struct debuggee *debuggee, sonde_DebugRecord record, const pb_msgdesc_t *type,
                 const void *message);
void events_send_output(struct watcher *watcher, const void *bytes, size_t size);
// Adds the count of missed events to the backlog, if there are any.
void events_append_missed(struct watcher *watcher);
void events_flush(struct watcher *watcher);
uint64_t events_missed_count(void);

// Lets every session, or one, read the module's file.
void events_grant(struct debuggee *debuggee, struct module *module);
void events_grant_to(struct watcher *watcher, struct module *module);
