#include "backends/debug/debuggee.h"

#include "backends/debug/images.h"
#include "backends/debug/invocation.h"
#include "backends/debug/watcher.h"

const struct sonde_host *debug_host;
struct debuggee *debuggee_current;

void debuggee_wake(struct debuggee *debuggee) {
  debug_host->job_at(debuggee->job, 0);
}

uint32_t debuggee_live_tid(const struct debuggee *debuggee) {
  if (table_get(&debuggee->by_tid, debuggee->pid))
    return debuggee->pid;
  for (EACH(struct invocation, thread, &debuggee->invocations))
    if (thread->role == ROLE_THREAD)
      return thread->tid;
  return debuggee->pid;
}

void debuggee_describe(const struct debuggee *debuggee, sonde_DebugContext *context) {
  *context = (sonde_DebugContext){.pid = debuggee->pid,
                                  .invocations = debuggee->thread_count,
                                  .is_held = debuggee->is_held || debuggee->awaits_exec};
  for (EACH(struct invocation, thread, &debuggee->invocations))
    context->suspended += invocation_is_suspended(thread);
  for (EACH(struct image, image, &debuggee->images))
    context->modules++;
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    context->sessions += !watcher->is_detaching;
}
