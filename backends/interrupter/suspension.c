#include "backends/interrupter/suspension.h"

#include "backends/interrupter/tracee.h"
#include "base/table.h"
#include "loop/timer.h"
#include "process/reaper.h"
#include <errno.h>
#include <sys/wait.h>

// Limit: for a thread to stop. Past it: the sample is counted as lost.
#define LIMIT_INTERRUPT_WAIT_MS 100U

// Our claim on the wait statuses of one thread id.
struct claim {
  uint32_t tid;
  bool is_attached;
  // A thread that execs takes its leader's id, and reports its stop under that.
  struct claim *leader;
  unsigned followers;
  suspension_handler *handler;
  void *context;
  struct loop_timer timer;
};

static struct table claims;

static void claim_status(void *context, uint32_t tid, int status);

static int claim_get(uint32_t tid, struct claim **claim) {
  if ((*claim = table_get(&claims, tid)))
    return 0;
  // Its watcher may be only the launcher, or may be expecting its stops.
  uint64_t tracer = 0;
  if (reaper_is_watched(tid) && proc_status_number(tid, "TracerPid", false, &tracer) == 0 && tracer)
    return -EEXIST;
  struct claim *made = calloc(1, sizeof *made);
  int result = made ? reaper_trace(tid, claim_status, made) : -ENOMEM;
  if (result == 0 && (result = table_put(&claims, tid, made)) < 0)
    reaper_untrace(tid);
  if (result < 0) {
    free(made);
    return result;
  }
  if (claims.count == 1)
    tracee_defer_own_stops(true);
  made->tid = tid;
  *claim = made;
  return 0;
}

static void claim_free_if_unused(struct claim *claim) {
  if (!claim || claim->is_attached || claim->followers)
    return;
  reaper_untrace(claim->tid);
  table_remove(&claims, claim->tid);
  free(claim);
  if (!claims.count)
    tracee_defer_own_stops(false);
}

static void claim_detached(struct claim *claim) {
  struct claim *leader = claim->leader;
  loop_timer_stop(&claim->timer);
  claim->is_attached = false;
  claim->leader = NULL;
  claim_free_if_unused(claim);
  if (leader)
    leader->followers--;
  claim_free_if_unused(leader);
}

static void claim_notify(struct claim *claim, int result) {
  suspension_handler *handler = claim->handler;
  claim->handler = NULL;
  if (handler)
    handler(claim->context, result);
}

static void claim_status(void *context, uint32_t tid, int status) {
  struct claim *claim = context;
  claim_notify(claim, WIFSTOPPED(status) ? 0 : -ESRCH);
  // A thread that is being killed cannot be detached, and the reaper will take its end.
  if (WIFSTOPPED(status))
    tracee_resume(tid, status);
  else if (claim->followers) // the reaper forgets an id that ends, and an exec may yet take it
    reaper_trace(tid, claim_status, claim);
  claim_detached(claim);
}

static void claim_timed_out(struct loop_timer *timer) {
  struct claim *claim = CONTAINER_OF(timer, struct claim, timer);
  bool is_ours = tracee_is_ours(claim->tid);
  claim_notify(claim, is_ours ? -ETIMEDOUT : -ESRCH);
  if (is_ours) {
    loop_timer_set_in_ms(timer, LIMIT_INTERRUPT_WAIT_MS, claim_timed_out);
    return;
  }
  // Its id ended in an exec. If that is still under way, the stop is yet to come.
  struct claim *leader = claim->leader;
  if (leader && !leader->is_attached && tracee_is_ours(leader->tid)) {
    leader->is_attached = true;
    loop_timer_set_in_ms(&leader->timer, LIMIT_INTERRUPT_WAIT_MS, claim_timed_out);
  }
  claim_detached(claim);
}

static int explain_refusal(uint32_t tid) {
  uint64_t tracer = 0;
  struct proc_stat stat;
  if (proc_status_number(tid, "TracerPid", false, &tracer) < 0 ||
      proc_thread_stat_read(tid, tid, &stat) < 0 || stat.state == 'Z' || stat.state == 'X')
    return -ESRCH;
  // A leader that we have not attached to is ours only if a thread took its id in an exec.
  if (tracer)
    return tracer == (uint64_t)getpid() && table_get(&claims, tid) ? -EBUSY : -EEXIST;
  return tracee_check(tid) == -EPERM ? -EPERM : -EIO;
}

int suspension_request(uint32_t pid, uint32_t tid, suspension_handler *handler, void *context) {
  struct claim *claim, *leader = NULL;
  int result = claim_get(tid, &claim);
  if (result < 0)
    return result;
  if (claim->is_attached)
    return claim->handler ? -EEXIST : -EALREADY;
  if (pid != tid)
    result = claim_get(pid, &leader);
  if (result == 0)
    result = tracee_interrupt(tid);
  if (result < 0) {
    claim_free_if_unused(claim);
    claim_free_if_unused(leader);
    return result == -EPERM || result == -EACCES ? explain_refusal(tid) : result;
  }
  claim->is_attached = true;
  claim->handler = handler;
  claim->context = context;
  claim->leader = leader;
  if (leader)
    leader->followers++;
  loop_timer_set_in_ms(&claim->timer, LIMIT_INTERRUPT_WAIT_MS, claim_timed_out);
  return 0;
}

void suspensions_free(void) {
  TABLE_FOR_EACH (entry, &claims) {
    struct claim *claim = entry->value;
    loop_timer_stop(&claim->timer);
    reaper_untrace(claim->tid);
    free(claim);
  }
  table_free(&claims);
}
