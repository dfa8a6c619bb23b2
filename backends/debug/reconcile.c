#include "backends/debug/reconcile.h"

#include "backends/debug/attach.h"
#include "backends/debug/breakpoints.h"
#include "backends/debug/frames.h"
#include "backends/debug/image_scan.h"
#include "backends/debug/launched.h"
#include "backends/debug/schedule.h"
#include "backends/debug/stops.h"
#include "backends/debug/watcher.h"
#include "base/clock.h"
#include <errno.h>
#include <sys/wait.h>

void debuggee_queue(struct sonde_call *call, const void *request, size_t size,
                    int (*run)(struct task *task, struct error *error)) {
  uint32_t pid = *(const uint32_t *)request;
  struct debuggee *debuggee = debuggee_current;
  struct watcher *watcher = watcher_find(debuggee, debug_host->call_session(call));
  if (!watcher) {
    debug_host->fail(call, -ESRCH, "this session is not attached to process %u", pid);
    return;
  }
  struct task *task = malloc(sizeof *task + size);
  if (!task) {
    debug_host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *task = (struct task){.call = call, .debuggee = debuggee, .watcher = watcher, .run = run};
  memcpy(task->request, request, size);
  list_append(&debuggee->tasks, &task->link);
  debuggee_wake(debuggee);
}

static void task_free(struct task *task) {
  list_remove(&task->link);
  free(task);
}

static void task_run(struct task *task) {
  struct error error;
  int result = task->watcher ? task->run(task, &error)
                             : ERROR(&error, -ESRCH, "this session has detached from process %u",
                                     task->debuggee->pid);
  task->attempts++;
  if (result == -EAGAIN)
    return;
  if (result < 0)
    debug_host->fail(task->call, result, "%s", error.message);
  task_free(task);
}

static void debuggee_free(struct debuggee *debuggee) {
  for (EACH(struct task, task, &debuggee->tasks)) {
    debug_host->fail(task->call, -ESRCH, "process %u has exited or been detached", debuggee->pid);
    task_free(task);
  }
  for (EACH(struct invocation, thread, &debuggee->invocations))
    invocation_free(thread);
  if (debuggee->watches_leader)
    reaper_untrace(debuggee->pid);
  breakpoints_remove_all(debuggee);
  images_clear(debuggee);
  sites_close(&debuggee->sites);
  launched_orphan(debuggee->launched);
  proc_ids_close(&debuggee->attach.threads);
  table_free(&debuggee->by_tid);
  debug_host->job_free(debuggee->job);
  free(debuggee);
  debuggee_current = NULL;
  frames_release();
}

static void debuggee_exited(struct debuggee *debuggee) {
  int status = debuggee->last_exit_status;
  struct error error;
  int result = launched_exited(debuggee, &error);
  if (result < 0)
    watcher_fail(launched_watcher(debuggee->launched), result, &error);
  for (EACH(struct watcher, watcher, &debuggee->watchers)) {
    watcher->end = (sonde_DebugEnd){true, WIFEXITED(status) ? (uint32_t)WEXITSTATUS(status) : 0,
                                    WIFSIGNALED(status) ? (uint32_t)WTERMSIG(status) : 0};
    watcher_detach(watcher);
  }
}

// What one part of the job asks of the rest.
enum turn {
  TURN_GO_ON,
  TURN_AGAIN, // as soon as the loop has had its turn
  TURN_WAIT,  // for a thread to stop
};

static enum turn turn_of(int result) {
  return result == -EAGAIN ? TURN_AGAIN : result == -EINPROGRESS ? TURN_WAIT : TURN_GO_ON;
}

static enum turn debuggee_settle(struct debuggee *debuggee) {
  enum turn turn = turn_of(schedule_stop(debuggee));
  if (turn == TURN_GO_ON)
    turn = turn_of(images_update(debuggee));
  if (turn == TURN_GO_ON)
    turn = turn_of(breakpoints_resolve(debuggee));
  if (turn == TURN_GO_ON) {
    schedule_rest(debuggee);
    turn = turn_of(watchers_send_initial_state(debuggee));
  }
  if (turn == TURN_GO_ON)
    turn = turn_of(stops_report(debuggee));
  return turn;
}

static enum turn debuggee_serve(struct debuggee *debuggee) {
  for (;;) {
    enum turn turn = debuggee_settle(debuggee);
    if (turn != TURN_GO_ON)
      return turn;
    if (list_is_empty(&debuggee->tasks))
      return turn_of(schedule_resume(debuggee));
    task_run(CONTAINER_OF(debuggee->tasks.next, struct task, link));
    if (debuggee->phase != DEBUGGEE_ATTACHED || debug_host->should_yield())
      return TURN_AGAIN;
  }
}

static void debuggee_advance(void *context) {
  struct debuggee *debuggee = context;
  enum turn turn = TURN_GO_ON;
  watchers_drop_stalled(debuggee);
  if (debuggee->phase == DEBUGGEE_ATTACHING)
    turn = turn_of(attach_continue(debuggee));
  if (debuggee->phase == DEBUGGEE_ATTACHED && !debuggee->thread_count)
    debuggee_exited(debuggee);
  if (debuggee->phase == DEBUGGEE_ATTACHED)
    turn = debuggee_serve(debuggee);
  else if (debuggee->phase == DEBUGGEE_DETACHING)
    turn = turn_of(schedule_stop(debuggee));

  for (EACH(struct task, task, &debuggee->tasks))
    if (!task->watcher)
      task_run(task);
  if (turn == TURN_GO_ON)
    watchers_finish_detach(debuggee);
  if (list_is_empty(&debuggee->watchers) && list_is_empty(&debuggee->invocations))
    debuggee_free(debuggee);
  else if (turn == TURN_AGAIN || (debuggee->phase == DEBUGGEE_ATTACHED && !debuggee->thread_count))
    debuggee_wake(debuggee);
  else if (turn == TURN_WAIT || schedule_has_step_flag(debuggee))
    debug_host->job_at(debuggee->job, clock_now_ns() + SCHEDULE_POLL_MS * NS_PER_MS);
}

struct debuggee *debuggee_new(uint32_t pid) {
  struct debuggee *debuggee = calloc(1, sizeof *debuggee);
  if (!debuggee || !(debuggee->job = debug_host->job_new(debuggee_advance, debuggee))) {
    free(debuggee);
    return NULL;
  }
  debuggee->pid = pid;
  debuggee->status_changed = stops_handle_status;
  debuggee->phase = DEBUGGEE_DETACHING;
  debuggee->attach.threads.fd = -1;
  list_init(&debuggee->watchers);
  list_init(&debuggee->tasks);
  list_init(&debuggee->invocations);
  list_init(&debuggee->breakpoints);
  list_init(&debuggee->images);
  debuggee_current = debuggee;
  debuggee_wake(debuggee);
  return debuggee;
}
