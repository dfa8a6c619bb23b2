#include "process/thread_stop.h"

#include "base/clock.h"
#include "base/table.h"
#include "process/procfs.h"
#include "process/reaper.h"
#include "process/seize.h"
#include "process/tracee.h"
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

// Limit: for an exec to let a tracer attach. Past it: the sample is counted as lost.
#define LIMIT_STOP_ATTACH_US 2000U

enum {
  FIRST_POLL_MS = 250,
  OVERDUE_POLL_MS = 100,
};

// Our claim on the wait statuses of one thread id.
struct claim {
  uint32_t tid;
  bool is_attached;
  // A thread that execs takes its leader's id, and reports its stop under that.
  struct claim *leader;
  unsigned followers;
  thread_stop_handler *handler;
  void *context;
  struct loop_timer timer;
  struct restart restart;
};

// A repeated wait, of a thread that has no tracer.
struct deadline {
  uint32_t pid, tid;
  uint64_t time_ns;
  uint64_t switches; // the thread's, once it has blocked again
  uint64_t poll_ns;
  struct loop_timer timer;
};

static struct table claims, deadlines;

static long request(int what, uint32_t tid, int signal) {
  return syscall(SYS_ptrace, (long)what, (long)tid, 0L, (long)signal);
}

// Only a thread that is ours can be interrupted.
static bool interrupt(uint32_t tid) {
  return request(PTRACE_INTERRUPT, tid, 0) == 0;
}

static uint64_t switches_read(uint32_t tid) {
  uint64_t count = UINT64_MAX;
  proc_status_number(tid, "voluntary_ctxt_switches", false, &count);
  return count;
}

static void deadline_free(struct deadline *deadline) {
  if (deadline)
    loop_timer_stop(&deadline->timer);
  free(deadline);
}

// A thread that has blocked again has left that wait, or has met a tracer that now sees to it. The
// polls let us exit soon after that.
static void deadline_check(struct loop_timer *timer) {
  struct deadline *deadline = CONTAINER_OF(timer, struct deadline, timer);
  uint32_t pid = deadline->pid, tid = deadline->tid;
  bool is_waiting = switches_read(tid) <= deadline->switches;
  uint64_t now_ns = clock_now_ns();
  if (is_waiting && now_ns < deadline->time_ns) {
    deadline->poll_ns *= 2;
    loop_timer_set(timer, MIN(deadline->time_ns, now_ns + deadline->poll_ns), deadline_check);
    return;
  }
  deadline_free(table_remove(&deadlines, tid));
  if (is_waiting)
    thread_stop_request(&(struct thread_stop){pid, tid, .timeout_ms = OVERDUE_POLL_MS});
}

int thread_stop_detach(const struct restart *restart, int signal) {
  uint32_t tid = restart->tid;
  uint64_t time_ns = restarts_have_given_up() ? 0 : restart_pending_deadline(restart);
  struct deadline *deadline = time_ns ? malloc(sizeof *deadline) : NULL;
  deadline_free(table_remove(&deadlines, tid));
  if (deadline && table_put(&deadlines, tid, deadline) == 0) {
    uint64_t poll_ns = FIRST_POLL_MS * NS_PER_MS;
    *deadline = (struct deadline){restart->pid, tid, time_ns, switches_read(tid) + 1, poll_ns};
    loop_timer_set(&deadline->timer, MIN(time_ns, clock_now_ns() + poll_ns), deadline_check);
  } else {
    free(deadline);
  }
  return request(PTRACE_DETACH, tid, signal) < 0 ? -errno : 0;
}

static void claim_free_if_unused(struct claim *claim) {
  if (!claim || claim->is_attached || claim->followers)
    return;
  reaper_untrace(claim->tid);
  table_remove(&claims, claim->tid);
  free(claim);
}

static void claim_detached(struct claim *claim) {
  struct claim *leader = claim->leader;
  loop_timer_stop(&claim->timer);
  restart_forget(&claim->restart);
  claim->restart.phase = RESTART_IDLE;
  claim->restart.repeated_pc = 0;
  claim->is_attached = false;
  claim->leader = NULL;
  claim_free_if_unused(claim);
  if (leader)
    leader->followers--;
  claim_free_if_unused(leader);
}

static void claim_notify(struct claim *claim, int result,
                         const struct user_regs_struct *registers) {
  thread_stop_handler *handler = claim->handler;
  claim->handler = NULL;
  if (handler)
    handler(claim->context, result, registers);
}

// Returns whether the thread is still attached. One that is being killed cannot be detached, and
// the reaper will take its end.
static bool claim_stopped(struct claim *claim, int status) {
  struct restart *restart = &claim->restart;
  struct user_regs_struct registers;
  int signal = status >> 16 ? 0 : WSTOPSIG(status);
  int result = registers_read(claim->tid, &registers);
  claim_notify(claim, result, &registers);
  // A stop for job control needs nothing: the kernel puts a detached thread back into it.
  if (result == 0 && (signal || WSTOPSIG(status) == SIGTRAP)) {
    restart_at_stop(restart, signal, &registers);
    restart_before_signal(restart, signal, &registers);
    if (restart_resume(restart, signal, &registers))
      return request(PTRACE_SYSCALL, claim->tid, signal) == 0;
  }
  thread_stop_detach(restart, signal);
  return false;
}

static void claim_status(void *context, uint32_t tid, int status) {
  struct claim *claim = context;
  enum restart_step step = restart_take_status(&claim->restart, status);
  loop_timer_stop(&claim->timer);
  if (step == RESTART_GOES_ON) {
    if (restarts_have_given_up())
      interrupt(tid);
    request(PTRACE_SYSCALL, tid, 0);
    return;
  }
  if (step == RESTART_DONE) {
    thread_stop_detach(&claim->restart, 0);
  } else if (!WIFSTOPPED(status)) {
    claim_notify(claim, -ESRCH, NULL);
    if (claim->followers) // the reaper forgets an id that ends, and an exec may yet take it
      reaper_trace(tid, claim_status, claim);
  } else if (claim_stopped(claim, status)) {
    return;
  }
  claim_detached(claim);
}

static void claim_timed_out(struct loop_timer *timer) {
  struct claim *claim = CONTAINER_OF(timer, struct claim, timer);
  bool is_ours = interrupt(claim->tid);
  claim_notify(claim, is_ours ? -ETIMEDOUT : -ESRCH, NULL);
  if (is_ours) {
    loop_timer_set_in_ms(timer, OVERDUE_POLL_MS, claim_timed_out);
    return;
  }
  // Its id ended in an exec. If that is still under way, the stop is yet to come.
  struct claim *leader = claim->leader;
  if (leader && !leader->is_attached && interrupt(leader->tid)) {
    leader->is_attached = true;
    loop_timer_set_in_ms(&leader->timer, OVERDUE_POLL_MS, claim_timed_out);
  }
  claim_detached(claim);
}

static void claim_interrupt(struct restart *restart) {
  claim_timed_out(&CONTAINER_OF(restart, struct claim, restart)->timer);
}

static int claim_get(uint32_t pid, uint32_t tid, struct claim **claim) {
  if ((*claim = table_get(&claims, tid)))
    return 0;
  struct claim *made = malloc(sizeof *made);
  int result = made ? reaper_trace(tid, claim_status, made) : -ENOMEM;
  if (result == 0 && (result = table_put(&claims, tid, made)) < 0)
    reaper_untrace(tid);
  if (result < 0) {
    free(made);
    return result;
  }
  *made = (struct claim){tid, .restart = {pid, tid, claim_interrupt}};
  *claim = made;
  return 0;
}

static int explain_refusal(uint32_t tid) {
  uint32_t tracer = tracee_tracer(tid);
  struct proc_stat stat;
  if (proc_thread_stat_read(tid, tid, &stat) < 0 || stat.state == 'Z' || stat.state == 'X')
    return -ESRCH;
  // A leader that we have not attached to is ours only if a thread took its id in an exec.
  if (tracer)
    return tracer == (uint32_t)getpid() && table_get(&claims, tid) ? -EBUSY : -EEXIST;
  // If we may trace it, another tracer has just let go.
  return tracee_check(tid) == -EPERM ? -EPERM : -EEXIST;
}

static int claim_attach(struct claim *claim, bool was_running) {
  claim->restart.start = (struct wait_start){0};
  if (!was_running)
    restart_prepare(&claim->restart);
  int result = seize_in_time(claim->tid, PTRACE_O_TRACESYSGOOD, LIMIT_STOP_ATTACH_US);
  if ((result == 0 || result == -EAGAIN) && interrupt(claim->tid))
    return 0;
  return result == -EAGAIN ? -EBUSY : result ? result : -ESRCH;
}

int thread_stop_request(const struct thread_stop *stop) {
  uint32_t pid = stop->pid, tid = stop->tid;
  struct claim *claim, *leader = NULL;
  int result = claim_get(pid, tid, &claim);
  if (result < 0)
    return result;
  // It cannot leave its call without our knowledge.
  if (claim->restart.phase != RESTART_IDLE) {
    if (stop->handler)
      stop->handler(stop->context, 0, &claim->restart.registers);
    return 0;
  }
  if (claim->is_attached)
    return claim->handler ? -EEXIST : -EALREADY;
  // A debugger in this process may be watching the leader already.
  if (pid != tid && (result = claim_get(pid, pid, &leader)) == -EEXIST)
    result = 0;
  if (result == 0)
    result = claim_attach(claim, stop->was_running);
  if (result < 0) {
    claim_free_if_unused(claim);
    claim_free_if_unused(leader);
    return result == -EPERM || result == -EACCES ? explain_refusal(tid) : result;
  }
  claim->is_attached = true;
  claim->handler = stop->handler;
  claim->context = stop->context;
  claim->leader = leader;
  if (leader)
    leader->followers++;
  loop_timer_set_in_ms(&claim->timer, stop->timeout_ms, claim_timed_out);
  return 0;
}

bool thread_stops_are_busy(void) {
  return claims.count || deadlines.count;
}

void thread_stops_give_up(void) {
  restarts_give_up();
  TABLE_FOR_EACH (entry, &deadlines)
    deadline_free(entry->value);
  table_free(&deadlines);
  TABLE_FOR_EACH (entry, &claims)
    if (((const struct claim *)entry->value)->is_attached)
      interrupt((uint32_t)entry->key);
}
