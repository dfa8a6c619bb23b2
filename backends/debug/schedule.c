#include "backends/debug/schedule.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/images.h"
#include "base/clock.h"
#include <errno.h>

// Limit: for a thread in an uninterruptible wait to stop. Past it: it is shown as blocked.
#define LIMIT_DEBUG_BLOCKED_MS 200U
// Limit: for any other thread to stop. Past it: it is shown as blocked.
#define LIMIT_DEBUG_STOP_MS 5000U
// Limit: that one AArch64 thread runs alone in an exclusive sequence. Past it: the others run too,
// and it may hit its breakpoint again.
#define LIMIT_DEBUG_SEQUENCE_MS 500U

enum {
  OVERDUE_MS = 5
};

static bool thread_is_detaching(const struct invocation *thread) {
  return thread->role == ROLE_DETACHING || thread->debuggee->phase == DEBUGGEE_DETACHING;
}

static bool thread_may_run(const struct invocation *thread) {
  return thread->debuggee->phase == DEBUGGEE_ATTACHED && thread->role != ROLE_DETACHING &&
         !invocation_is_suspended(thread);
}

// A thread in an exec takes the id of the process, some time before it says so.
static bool is_exec_under_way(const struct debuggee *debuggee) {
  return !table_get(&debuggee->by_tid, debuggee->pid) && debug_thread_state(debuggee->pid) != 'Z' &&
         debug_ptrace(PTRACE_INTERRUPT, debuggee->pid, 0, 0) == 0;
}

// Returns whether the thread is still worth waiting for. It may be freed.
static bool thread_await(struct invocation *thread) {
  if (thread->state != INVOCATION_STOPPING)
    return false;
  uint64_t waited_ns = clock_now_ns() - thread->stopping_since_ns;
  if (waited_ns < OVERDUE_MS * NS_PER_MS)
    return true;
  struct debuggee *debuggee = thread->debuggee;
  char state = debug_thread_state(thread->tid);
  // A main thread that exits before the others is not reported until they have all gone. And an
  // exec by a thread that we have not seized yet replaces it without a word.
  bool is_lost =
      thread->tid == debuggee->pid
          ? (state == 'Z' && debuggee->thread_count > 1) ||
                (debuggee->phase != DEBUGGEE_ATTACHED &&
                 (state == 'Z' || debug_ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0) < 0))
          : state == 'X' && debuggee->phase != DEBUGGEE_ATTACHED && !is_exec_under_way(debuggee);
  if (is_lost) {
    invocation_announce(thread, sonde_DebugRecord_DEBUG_RECORD_INVOCATION_UNREGISTERED);
    invocation_free(thread);
    return false;
  }
  if (waited_ns >= (state == 'D' ? LIMIT_DEBUG_BLOCKED_MS : LIMIT_DEBUG_STOP_MS) * NS_PER_MS)
    thread->state = INVOCATION_BLOCKED;
  return thread->state == INVOCATION_STOPPING;
}

// A thread that is to stay stopped must not be left with anything half done: its registers would
// mislead, and a step flag would kill it if the tracer were killed. Clearing that flag costs a
// stop, which the next step would make needless, so it waits a little.
static bool thread_is_mid_operation(const struct invocation *thread) {
  if (thread->signal)
    return thread->signal_is_quiet;
  return (thread->has_step_flag && !thread->report.reason &&
          clock_now_ns() - thread->resumed_ns >= SCHEDULE_POLL_MS * NS_PER_MS) ||
         thread->stop == STOP_IN_CALL;
}

static bool thread_is_single_stepping(const struct invocation *thread) {
  return thread->step.owner && !thread->step.goal;
}

static bool thread_has_signal_to_skip(const struct invocation *thread) {
  return thread_is_single_stepping(thread) && thread->step.takes_signals && thread->signal &&
         thread->signal_is_quiet;
}

// The handler of a signal that no session stopped for runs at full speed, and the step goes on
// once it has returned.
static void thread_skip_handler(struct invocation *thread) {
  if (!thread_has_signal_to_skip(thread))
    return;
  const struct cpu_registers *registers = invocation_registers(thread);
  struct debuggee *debuggee = thread->debuggee;
  // A handler that makes a system call fail returns past it, which is then the step's next stop.
  struct cpu_instruction next = invocation_next_instruction(thread);
  uint64_t goal = cpu_pc(registers) + (next.kind == INSTRUCTION_SYSTEM_CALL ? next.length : 0);
  if (images_is_shared_code(debuggee, goal) || sites_acquire(&debuggee->sites, goal) < 0)
    return;
  thread->step.goal = goal;
  thread->step.goal_sp = cpu_sp(registers);
  thread->step.awaits_handler = goal == cpu_pc(registers);
}

// Returns whether there is something to wait for. The thread may be freed.
static bool thread_bring_to_rest(struct invocation *thread) {
  // A transfer can take any time, and the detach does not wait for it.
  if (thread->is_released && thread_is_detaching(thread) && !restarts_have_given_up())
    return false;
  if (thread->state != INVOCATION_STOPPED) {
    if (thread_may_run(thread) && invocation_has_current_watches(thread))
      return false;
    invocation_interrupt(thread);
    return thread_await(thread);
  }
  if (thread_is_detaching(thread)) {
    invocation_detach(thread);
    return false;
  }
  if (!thread_may_run(thread))
    invocation_forget_touches(thread);
  invocation_update_watches(thread);
  if (thread_may_run(thread) || !thread_is_mid_operation(thread))
    return false;
  thread_skip_handler(thread);
  invocation_stop_again(thread);
  return thread->state == INVOCATION_STOPPING;
}

int schedule_stop(struct debuggee *debuggee) {
  int result = 0;
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    bool has_work = thread->state == INVOCATION_STOPPED
                        ? thread_is_detaching(thread)
                        : thread->state == INVOCATION_RUNNING && !thread_may_run(thread) &&
                              !thread->is_released;
    if (thread_bring_to_rest(thread))
      result = -EINPROGRESS;
    if (has_work && debug_host->should_yield())
      return -EAGAIN;
  }
  return result;
}

void schedule_rest(struct debuggee *debuggee) {
  bool is_any_blocked = false;
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    if (thread_may_run(thread))
      return;
    is_any_blocked |= thread->state != INVOCATION_STOPPED;
  }
  sites_disarm(&debuggee->sites);
  if (!is_any_blocked)
    sites_collect(&debuggee->sites);
}

static bool thread_is_ready(const struct invocation *thread) {
  return thread->state == INVOCATION_STOPPED && thread_may_run(thread);
}

// Over a breakpoint that has had its hit, or an access that a watchpoint has trapped ahead of.
static bool thread_must_pass(struct invocation *thread) {
  return thread_is_ready(thread) && !thread->is_job_stopped &&
         (invocation_has_touched(thread) ||
          (thread->passed_pc && sites_find(&thread->debuggee->sites, thread->passed_pc) &&
           cpu_pc(invocation_registers(thread)) == thread->passed_pc));
}

static void thread_lift_traps(struct invocation *thread) {
  struct sites *sites = &thread->debuggee->sites;
  uint64_t pc = cpu_pc(invocation_registers(thread));
  if (!thread->sequence.exit_count) {
    sites_lift(sites, pc, pc + 1);
    return;
  }
  sites_arm(sites);
  sites_lift(sites, thread->sequence.start, thread->sequence.end);
}

// A signal handler that ran before the instruction would come back to the same breakpoint, so
// signals wait. A system call can block, so a pass lasts only until the call has begun.
static void thread_step(struct invocation *thread, bool is_pass) {
  struct cpu_instruction next = invocation_next_instruction(thread);
  bool is_call =
      next.kind == INSTRUCTION_SYSTEM_CALL || (thread->stop == STOP_IN_CALL && !thread->passed_pc);
  bool enters_handler = thread_is_single_stepping(thread) && thread->signal &&
                        !(is_pass && thread_has_signal_to_skip(thread));
  if (!enters_handler && (is_pass || (!is_call && !thread->step.takes_signals)))
    invocation_defer_signals(thread);
  thread->step_may_repeat = next.kind == INSTRUCTION_REPEATED;
  int request = enters_handler                      ? PTRACE_SINGLESTEP
                : is_pass && is_call                ? PTRACE_SYSCALL
                : invocation_begin_sequence(thread) ? PTRACE_CONT
                                                    : PTRACE_SINGLESTEP;
  if (is_pass)
    thread_lift_traps(thread);
  invocation_run(thread, request);
}

// While the trap is out of the code, no other thread may run.
static int thread_pass(struct invocation *passer) {
  struct debuggee *debuggee = passer->debuggee;
  int result = 0;
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    bool was_running = thread->state == INVOCATION_RUNNING;
    invocation_interrupt(thread);
    if (thread_await(thread))
      result = -EINPROGRESS;
    if (was_running && debug_host->should_yield())
      return -EAGAIN;
  }
  if (result == 0) {
    debuggee->passer = passer;
    debuggee->has_run_since_scan = true;
    thread_step(passer, true);
  }
  return result;
}

static void thread_resume(struct invocation *thread) {
  thread_skip_handler(thread);
  if (thread->is_job_stopped && thread->stop == STOP_PLAIN) {
    // It stays stopped, as it would with no debugger, and reports when it is continued.
    invocation_run(thread, PTRACE_LISTEN);
  } else if (thread->is_job_stopped) {
    invocation_stop_again(thread);
  } else if (thread_is_single_stepping(thread)) {
    thread_step(thread, false);
  } else {
    thread->passed_pc = 0;
    invocation_run(thread, PTRACE_CONT);
  }
}

// A sequence may spin on a lock that one of the stopped threads holds.
static int pass_await(struct invocation *passer) {
  if (!passer->sequence.exit_count)
    return 0;
  if (clock_now_ns() - passer->sequence_since_ns >= LIMIT_DEBUG_SEQUENCE_MS * NS_PER_MS) {
    passer->passed_pc = 0;
    invocation_interrupt(passer);
  }
  return -EINPROGRESS;
}

int schedule_resume(struct debuggee *debuggee) {
  if (debuggee->passer)
    return pass_await(debuggee->passer);
  bool is_any_ready = false;
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    if (thread_must_pass(thread))
      return thread_pass(thread);
    is_any_ready |= thread_is_ready(thread);
  }
  if (!is_any_ready)
    return 0;
  sites_arm(&debuggee->sites);
  debuggee->has_run_since_scan = true;
  // The thread that starts first tends to hit first, so they take turns at it.
  struct list *first = debuggee->invocations.next;
  list_remove(first);
  list_append(&debuggee->invocations, first);
  for (EACH(struct invocation, thread, &debuggee->invocations))
    if (thread_is_ready(thread)) {
      thread_resume(thread);
      if (debug_host->should_yield())
        return -EAGAIN;
    }
  return 0;
}

bool schedule_has_step_flag(const struct debuggee *debuggee) {
  for (EACH(struct invocation, thread, &debuggee->invocations))
    if (thread->state == INVOCATION_STOPPED && thread->has_step_flag && !thread->signal)
      return true;
  return false;
}
