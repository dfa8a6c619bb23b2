#include "process/restart.h"

#include "base/clock.h"
#include "process/procfs.h"
#include "process/tracee.h"
#include <errno.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

// Limit: by which a stop may lengthen a timeout, or 1% of it if more. Past it: the tracer stays,
// detached, to end the wait on time.
#define LIMIT_RESTART_LATENESS_MS 5U

enum {
  SYSTEM_CALL_STOP = SIGTRAP | 0x80,
  // An exec by another thread takes a main thread from its tracer without a word.
  OWNERSHIP_POLL_MS = 1000,
  // For a thread to get back into its wait, and look for its event once more.
  RESTART_ENTRY_MS = 1,
};

static bool has_given_up;

void restarts_give_up(void) {
  has_given_up = true;
}

bool restarts_have_given_up(void) {
  return has_given_up;
}

bool restart_would_be_exact(uint32_t pid, uint32_t tid) {
  struct proc_stat stat;
  struct blocked_call seen;
  // Job control has done to the call all that a stop can.
  if (proc_thread_stat_read(pid, tid, &stat) < 0 || stat.state == 'T')
    return true;
  // A 32-bit thread numbers its calls in another way.
  if (tracee_is_32_bit(tid))
    return false;
  bool has_driver = tracee_has_driver_open(pid);
  int result = blocked_call_read(pid, tid, &seen);
  if (result < 0 || seen.call.number < 0)
    return result != -EBUSY || !has_driver;
  const struct system_call *call = &seen.call;
  enum transfer_outlook outlook = transfer_foresee(pid, tid, call);
  if (outlook == TRANSFER_AT_RISK ||
      ((outlook == TRANSFER_CONTINUED || wait_is_always_broken(call->number)) &&
       !call_can_be_confirmed(tid, call)))
    return false;
  // Each part of a transfer would get the whole timeout.
  uint64_t timeout_ns = wait_timeout_ns(pid, tid, call);
  return !timeout_ns ||
         (outlook == TRANSFER_NONE && timeout_ns / NS_PER_S < CALL_LONGEST_DEADLINE_S &&
          wait_start_read(tid).ran_ns);
}

void restart_prepare(struct restart *restart) {
  restart->start = wait_start_read(restart->tid);
}

void restart_forget(struct restart *restart) {
  loop_timer_stop(&restart->timer);
}

static bool is_past(uint64_t deadline_ns) {
  return deadline_ns && deadline_ns <= clock_now_ns();
}

static bool will_run_handler(uint32_t tid, int signal) {
  struct signal_sets sets = tracee_signals(tid);
  return sets.handled & (sets.pending | (signal ? SIGNAL_BIT(signal) : 0));
}

// A wait of unknown age is taken to have just begun, so it never ends early.
static void deadline_set(const struct restart *restart, const struct system_call *call,
                         struct user_regs_struct *registers) {
  if (call_deadline(registers) || !call_can_have_deadline())
    return;
  uint64_t timeout_ns = wait_timeout_ns(restart->pid, restart->tid, call);
  if (!timeout_ns || timeout_ns / NS_PER_S >= CALL_LONGEST_DEADLINE_S)
    return;
  uint64_t start_ns = wait_start_time(restart->tid, restart->start);
  // Unless it was seen waiting, one that has submitted may have returned because its time was up.
  if (start_ns || !transfer_is_ring_wait(call))
    call_set_deadline(registers, (start_ns ? start_ns : clock_now_ns()) + timeout_ns);
}

void restart_at_stop(struct restart *restart, int signal, struct user_regs_struct *registers) {
  struct system_call call;
  uint32_t tid = restart->tid;
  bool is_affected = call_peek(registers, &call) && wait_is_broken_by_stops(call.number) &&
                     (call.result == -EINTR || call.result == -CALL_RESTART_UNLESS_HANDLED ||
                      transfer_is_ring_wait(&call)) &&
                     call_confirm(tid, registers, &call);
  if (is_affected) {
    // Only a wait that has just looked for its event may time out.
    bool is_over = call.result == -EINTR && is_past(call_deadline(registers)) &&
                   !will_run_handler(tid, signal);
    deadline_set(restart, &call, registers);
    if (is_over)
      call_set_result(registers, wait_timeout_result(restart->pid, &call));
    else if (call.result == -EINTR && call_repeat(tid, registers, &call))
      restart->repeated_pc = registers_pc(registers);
    registers_write(tid, registers);
  }
  restart->start = (struct wait_start){0};
}

void restart_before_signal(struct restart *restart, int signal,
                           struct user_regs_struct *registers) {
  if (!restart->repeated_pc || restart->repeated_pc != registers_pc(registers) ||
      !will_run_handler(restart->tid, signal))
    return;
  call_fail_after_all(registers);
  registers_write(restart->tid, registers);
}

static bool part_begin(struct restart *restart) {
  struct system_call part;
  struct user_regs_struct registers = restart->registers;
  if (has_given_up || is_past(restart->deadline_ns) ||
      !transfer_next(restart->tid, &restart->transfer, &part))
    return false;
  call_make(&registers, &part);
  registers_write(restart->tid, &registers);
  restart->phase = RESTART_ENTERING;
  return true;
}

static void registers_restore(struct restart *restart) {
  call_set_result(&restart->registers, restart->transfer.call.result);
  registers_write(restart->tid, &restart->registers);
}

static void timer_fired(struct loop_timer *timer);

static void timer_set(struct restart *restart) {
  uint64_t time_ns = restart->deadline_ns ? restart->deadline_ns : UINT64_MAX;
  uint64_t now_ns = clock_now_ns();
  if (restart->phase != RESTART_IDLE)
    time_ns = MIN(time_ns, now_ns + OWNERSHIP_POLL_MS * NS_PER_MS);
  loop_timer_set(&restart->timer, MAX(time_ns, now_ns + RESTART_ENTRY_MS * NS_PER_MS), timer_fired);
}

static void timer_fired(struct loop_timer *timer) {
  struct restart *restart = CONTAINER_OF(timer, struct restart, timer);
  if (is_past(restart->deadline_ns) || tracee_tracer(restart->tid) != (uint32_t)getpid())
    restart->interrupt(restart);
  else
    timer_set(restart);
}

bool restart_resume(struct restart *restart, int signal, const struct user_regs_struct *registers) {
  struct system_call call;
  if (has_given_up || !call_peek(registers, &call))
    return false;
  uint64_t deadline_ns = call_deadline(registers);
  bool is_wait = deadline_ns && call.result == -CALL_RESTART_UNLESS_HANDLED;
  if (!is_wait && !transfer_find(restart->pid, restart->tid, registers, &call, &restart->transfer))
    return false;
  // A handler ends the call early with no tracer too.
  if (signal && will_run_handler(restart->tid, signal))
    return false;
  if (!is_wait && transfer_is_ring_wait(&call) &&
      (deadline_ns ? is_past(deadline_ns)
                   : wait_timeout_ns(restart->pid, restart->tid, &call) != 0))
    return false;
  restart->registers = *registers;
  restart->deadline_ns = deadline_ns;
  if (is_wait)
    timer_set(restart);
  return !is_wait && part_begin(restart);
}

static enum restart_step part_ended(struct restart *restart) {
  struct user_regs_struct registers;
  struct system_call part = {0};
  if (registers_read(restart->tid, &registers) == 0)
    call_peek(&registers, &part);
  if (transfer_advance(&restart->transfer, part.result) && part_begin(restart))
    return RESTART_GOES_ON;
  registers_restore(restart);
  return RESTART_DONE;
}

// A debugger may have put a breakpoint on the instruction that makes the call.
static bool has_met_breakpoint(const struct restart *restart, int status) {
  siginfo_t info;
  return status >> 8 == SIGTRAP &&
         ptrace(PTRACE_GETSIGINFO, (pid_t)restart->tid, NULL, &info) == 0 && info.si_code > 0;
}

static enum restart_step status_take(struct restart *restart, int status) {
  typeof(restart->phase) phase = restart->phase;
  restart->phase = RESTART_IDLE;
  if (phase == RESTART_IDLE || !WIFSTOPPED(status) || status >> 16 == PTRACE_EVENT_EXEC)
    return RESTART_NOT_TAKEN;
  if (WSTOPSIG(status) != SYSTEM_CALL_STOP) {
    registers_restore(restart);
    return has_met_breakpoint(restart, status) ? RESTART_DONE : RESTART_NOT_TAKEN;
  }
  if (phase == RESTART_IN_PART)
    return part_ended(restart);
  restart->phase = RESTART_IN_PART;
  return RESTART_GOES_ON;
}

enum restart_step restart_take_status(struct restart *restart, int status) {
  enum restart_step step = status_take(restart, status);
  loop_timer_stop(&restart->timer);
  if (step == RESTART_GOES_ON)
    timer_set(restart);
  else
    restart->deadline_ns = 0;
  return step;
}

uint64_t restart_pending_deadline(const struct restart *restart) {
  struct system_call call;
  if (!restart->deadline_ns || !call_peek(&restart->registers, &call))
    return 0;
  uint64_t timeout_ns = wait_timeout_ns(restart->pid, restart->tid, &call);
  uint64_t allowed_ns = MAX(LIMIT_RESTART_LATENESS_MS * NS_PER_MS, timeout_ns / 100);
  uint64_t now_ns = clock_now_ns();
  return now_ns + timeout_ns > restart->deadline_ns + allowed_ns
             ? MAX(restart->deadline_ns, now_ns + RESTART_ENTRY_MS * NS_PER_MS)
             : 0;
}
