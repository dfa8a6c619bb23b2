#include "backends/debug/attach.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/eligibility.h"
#include "backends/debug/launched.h"
#include "backends/debug/messages.h"
#include "backends/debug/schedule.h"
#include "backends/debug/stops.h"
#include "backends/debug/watcher.h"
#include "base/clock.h"
#include "process/reaper.h"
#include "profile/snapshot_tracer.h"
#include <errno.h>
#include <sys/wait.h>

// Limit: for a capture to let go of a thread. Past it: the attach is refused.
#define LIMIT_DEBUG_SHARE_MS 2000U
// Limit: to get hold of every thread. Past it: the attach is refused.
#define LIMIT_DEBUG_ATTACH_MS 10000U

enum {
  REFUSALS_BELIEVED = 32
};

// The interrupter holds a thread only for a moment, unless the thread will not stop.
static int await_shared(struct debuggee *debuggee, uint32_t tid, struct error *error) {
  proc_ids_close(&debuggee->attach.threads);
  if (clock_now_ns() - debuggee->attach.start_ns < LIMIT_DEBUG_SHARE_MS * NS_PER_MS)
    return -EINPROGRESS;
  return ERROR(error, -EBUSY,
               "thread %u is in use by a capture, or is finishing a call that one "
               "interrupted; end the capture, or send SIGTERM to process %u",
               tid, tracee_tracer(tid));
}

static bool is_traced_by(uint32_t tid, const char *name) {
  char found[16];
  return proc_comm_read(tracee_tracer(tid), found, sizeof found) == 0 && strcmp(found, name) == 0;
}

// -EEXIST: this tracer has stopped it to end a wait that an earlier session left.
static int refuse_watch(struct debuggee *debuggee, uint32_t tid, int result, struct error *error) {
  return result == -EEXIST ? await_shared(debuggee, tid, error)
                           : ERROR(error, result, "the agent ran out of memory");
}

static int refuse_seize(uint32_t pid, uint32_t tid, int result, struct error *error) {
  uint32_t tracer = tracee_tracer(tid);
  if (tracer)
    return ERROR(error, -EBUSY, "thread %u is already traced by process %u%s", tid, tracer,
                 is_traced_by(tid, TRACER_NAME) ? "; if that is only finishing a call for a "
                                                  "session that has ended, SIGTERM makes it let go"
                                                : "");
  return eligibility_refuse_forbidden(pid, result, error);
}

static bool thread_is_dead(uint32_t tid) {
  char state = debug_thread_state(tid);
  return state == 'Z' || state == 'X';
}

static int seize_thread(struct debuggee *debuggee, uint32_t tid, struct error *error) {
  if (table_get(&debuggee->by_tid, tid) || (tid == debuggee->pid && thread_is_dead(tid)))
    return 0;
  debuggee->attach.is_final = false;
  struct invocation *thread;
  int result = invocation_new(debuggee, tid, ROLE_THREAD, &thread);
  if (result < 0)
    return refuse_watch(debuggee, tid, result, error);
  // A new thread that was ours from birth may have had its first stop reaped unseen.
  siginfo_t info;
  if (debug_ptrace(PTRACE_GETSIGINFO, tid, 0, (uintptr_t)&info) == 0 &&
      info.si_code >> 8 == PTRACE_EVENT_STOP) {
    stops_handle_status(debuggee, tid, W_STOPCODE(info.si_code));
    return 0;
  }
  restart_prepare(&thread->restart);
  result = debug_seize(tid);
  if (result == 0)
    return 0;
  invocation_free(thread);
  if (result == -EAGAIN || result == -ESRCH || thread_is_dead(tid))
    return 0;
  if (is_traced_by(tid, SNAPSHOT_TRACER_NAME))
    return await_shared(debuggee, tid, error);
  // In an exec, a dead thread's id can pass to a live one between the two looks.
  return ++debuggee->attach.refusals < REFUSALS_BELIEVED
             ? 0
             : refuse_seize(debuggee->pid, tid, result, error);
}

// Threads come and go meanwhile, so the list is read until a reading that began with every known
// thread stopped finds no other.
static int seize_threads(struct debuggee *debuggee, struct error *error) {
  struct proc_ids *threads = &debuggee->attach.threads;
  if (!debuggee->watches_leader) {
    int result = reaper_trace(debuggee->pid, stops_handle_status, debuggee);
    if (result < 0)
      return refuse_watch(debuggee, debuggee->pid, result, error);
    debuggee->watches_leader = true;
  }
  if (clock_now_ns() - debuggee->attach.start_ns > LIMIT_DEBUG_ATTACH_MS * NS_PER_MS)
    return ERROR(error, -ETIMEDOUT, "the threads of process %u could not be stopped in %u seconds",
                 debuggee->pid, LIMIT_DEBUG_ATTACH_MS / 1000);
  if (threads->fd < 0) {
    int result = schedule_stop(debuggee);
    if (result < 0)
      return result;
    debuggee->attach.is_final = true;
    if ((result = proc_ids_open(threads, debuggee->pid)) < 0)
      return eligibility_refuse_unreadable(debuggee->pid, result, error);
  }
  for (uint32_t tid; (tid = proc_ids_next(threads));) {
    int result = seize_thread(debuggee, tid, error);
    if (result < 0 || debug_host->should_yield())
      return result < 0 ? result : -EAGAIN;
  }
  proc_ids_close(threads);
  if (!debuggee->attach.is_final)
    return -EAGAIN;
  if (debuggee->thread_count)
    return 0;
  // An exec by another thread makes the main one look dead for a moment.
  struct proc_stat stat;
  int result = proc_stat_read(debuggee->pid, &stat);
  if (result == 0 && (stat.state != 'Z' || stat.threads > 1))
    return -EINPROGRESS;
  return eligibility_refuse_unreadable(debuggee->pid, result ?: -ESRCH, error);
}

void attach_begin(struct debuggee *debuggee, bool at_exec) {
  if (debuggee->phase == DEBUGGEE_DETACHING) {
    debuggee->phase = DEBUGGEE_ATTACHING;
    debuggee->awaits_exec = at_exec;
    debuggee->attach.start_ns = clock_now_ns();
    debuggee->attach.refusals = 0;
    proc_ids_close(&debuggee->attach.threads);
  }
  debuggee_wake(debuggee);
}

int attach_continue(struct debuggee *debuggee) {
  struct error error;
  int result = seize_threads(debuggee, &error);
  if (result == -EAGAIN || result == -EINPROGRESS)
    return result;
  // An attach that overtakes a detach may have missed an exec.
  sites_close(&debuggee->sites);
  if (result == 0 &&
      (result = sites_open(&debuggee->sites, debuggee->pid, debuggee_live_tid(debuggee))) < 0)
    error_format(&error, "cannot open the memory of process %u: %s", debuggee->pid,
                 strerror(-result));
  if (result < 0) {
    for (EACH(struct watcher, watcher, &debuggee->watchers))
      watcher_fail(watcher, result, &error);
    return 0;
  }
  debuggee->phase = DEBUGGEE_ATTACHED;
  debuggee->is_stale = true;
  launched_release(debuggee->launched);
  return 0;
}
