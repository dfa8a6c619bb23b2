#include "backends/debug/stops.h"

#include "backends/debug/breakpoints.h"
#include "backends/debug/debug_system.h"
#include "backends/debug/events.h"
#include "backends/debug/frames.h"
#include "backends/debug/image_scan.h"
#include "backends/debug/queued_trap.h"
#include "backends/debug/untracked.h"
#include "backends/debug/watcher.h"
#include "base/clock.h"
#include <errno.h>
#include <sched.h>
#include <sys/wait.h>

enum {
  SYSTEM_CALL_STOP = SIGTRAP | 0x80,
  // The si_code of a step that has entered a signal handler.
  TRAP_HANDLER_ENTERED = SIGTRAP,
};

static uint64_t stop_count;

uint64_t stops_count(void) {
  return stop_count;
}

static void suspend_for(struct invocation *cause, sonde_DebugStopReason reason, uint32_t holders,
                        bool thread_only) {
  cause->report.reason = reason;
  for (EACH(struct invocation, thread, &cause->debuggee->invocations))
    if (thread == cause || (!thread_only && thread->role == ROLE_THREAD)) {
      thread->holders |= holders;
      invocation_cancel_step(thread);
    }
}

// With no `watch_ids`, which has one for each slot, the breakpoints at `pc` are hit.
static bool hit_breakpoints(struct invocation *thread, uint64_t pc, const uint32_t *watch_ids) {
  uint32_t holders = 0;
  bool thread_only = true;
  for (EACH(struct breakpoint, breakpoint, &thread->debuggee->breakpoints)) {
    bool is_hit = !watch_ids && breakpoint->kind == sonde_DebugBreakpointKind_DEBUG_BREAK &&
                  breakpoint->address == pc;
    for (unsigned slot = 0; watch_ids && slot < CPU_WATCH_SLOTS; slot++)
      is_hit |= watch_ids[slot] == breakpoint->id;
    if (!is_hit)
      continue;
    if (!breakpoint->owner) {
      thread->debuggee->is_stale = true;
      continue;
    }
    breakpoint->hits++;
    holders |= breakpoint->owner;
    thread_only &= breakpoint->thread_only;
    if (thread->report.breakpoint_count < ARRAY_SIZE(thread->report.breakpoints))
      thread->report.breakpoints[thread->report.breakpoint_count++] = breakpoint->id;
  }
  if (holders)
    suspend_for(thread,
                watch_ids ? sonde_DebugStopReason_DEBUG_STOP_WATCHPOINT
                          : sonde_DebugStopReason_DEBUG_STOP_BREAKPOINT,
                holders | thread->step.owner, thread_only && !thread->step.owner);
  return holders;
}

// The thread has come to its pc by a trap or by a step that a session asked for.
static void thread_arrived(struct invocation *thread, bool has_stepped) {
  const struct cpu_registers *registers = invocation_registers(thread);
  uint64_t pc = cpu_pc(registers);
  struct step_plan *step = &thread->step;
  // One stop at a time: this thread will trap again when it is resumed.
  if (invocation_is_suspended(thread) && !has_stepped)
    return;
  thread->passed_pc = pc;
  bool has_arrived =
      step->owner &&
      (step->goal ? pc == step->goal && cpu_sp(registers) >= step->goal_sp : has_stepped);
  // A breakpoint that a handler returns to has had its hit.
  bool is_back = has_arrived && step->awaits_handler;
  if (thread->role != ROLE_THREAD || (!is_back && hit_breakpoints(thread, pc, NULL)) ||
      !has_arrived)
    return;
  bool goes_on = is_back || (pc >= step->range_start && pc < step->range_end);
  invocation_drop_goal(thread);
  if (goes_on)
    invocation_plan_step(thread);
  else
    suspend_for(thread, sonde_DebugStopReason_DEBUG_STOP_STEP, step->owner, false);
}

// The thread has run an instruction, or a whole sequence, and so made any access that it was at.
static void thread_advanced(struct invocation *thread, bool is_step) {
  bool is_unfinished = is_step && thread->step_may_repeat &&
                       cpu_pc(invocation_registers(thread)) == thread->passed_pc;
  if (!is_unfinished)
    thread->passed_pc = 0;
  if (invocation_has_touched(thread) && hit_breakpoints(thread, 0, thread->touched))
    return;
  if (is_step && !is_unfinished && thread->step.owner && !thread->step.goal)
    thread_arrived(thread, true);
}

// A breakpoint can be removed between its trap and our hearing of it. That trap is known by the
// lack of any trap instruction where it came from.
static bool take_breakpoint_trap(struct invocation *thread) {
  struct cpu_registers *registers = invocation_registers(thread);
  uint64_t address = cpu_trap_address(registers);
  const struct site *site =
      thread->role == ROLE_DETACHING ? NULL : sites_find(&thread->debuggee->sites, address);
  bool is_ours = site && !(cpu_is_trap(site->original) && thread->passed_pc == address);
  if (!is_ours && cpu_has_trap_at(thread->tid, address))
    return false;
  if (cpu_pc(registers) != address) {
    cpu_register_set(registers, ARCH_PC, address);
    registers_write(thread->tid, &registers->general);
  }
  if (sequence_has_exit(&thread->sequence, address))
    thread_advanced(thread, true);
  else if (is_ours)
    thread_arrived(thread, false);
  return true;
}

// Returns the slots that it has noted.
static unsigned touches_note(struct invocation *thread, const siginfo_t *info) {
  unsigned slots =
      thread->has_had_watches ? cpu_watches_take_hits(thread->tid, info, thread->watches) : 0;
  for (unsigned slot = 0; slot < CPU_WATCH_SLOTS; slot++)
    if (slots >> slot & 1)
      thread->touched[slot] = thread->watches[slot].id;
  return slots;
}

// The access is yet to be made. Most sessions hear of it once the thread has been taken past it.
static void take_early_watch_trap(struct invocation *thread, unsigned slots) {
  for (unsigned slot = 0; slot < CPU_WATCH_SLOTS; slot++)
    if ((slots >> slot & 1) && thread->watches[slot].stops_early &&
        !invocation_is_suspended(thread)) {
      thread->passed_pc = cpu_pc(invocation_registers(thread));
      hit_breakpoints(thread, 0, (uint32_t[CPU_WATCH_SLOTS]){thread->touched[slot]});
    }
}

// Returns false for a SIGTRAP that is the program's own business.
static bool take_trap(struct invocation *thread, const siginfo_t *info) {
  enum cpu_trap trap = cpu_trap_of(info);
  if (trap == CPU_TRAP_BREAKPOINT)
    return take_breakpoint_trap(thread);
  bool is_in_handler = info->si_code == TRAP_HANDLER_ENTERED;
  bool is_step = thread->has_step_flag && (trap == CPU_TRAP_STEP || is_in_handler);
  if (!is_step && !(trap == CPU_TRAP_WATCH && thread->has_had_watches))
    return false;
  if (is_in_handler) {
    thread->stop = STOP_IN_CALL;
    invocation_forget_touches(thread);
  }
  unsigned slots = touches_note(thread, info);
  thread->is_before_access = CPU_WATCH_IS_EARLY && !is_step;
  if (thread->is_before_access)
    take_early_watch_trap(thread, slots);
  else
    thread_advanced(thread, is_step);
  return true;
}

static void thread_signalled(struct invocation *thread, int signal) {
  struct debuggee *debuggee = thread->debuggee;
  siginfo_t info;
  if (debug_ptrace(PTRACE_GETSIGINFO, thread->tid, 0, (uintptr_t)&info) < 0)
    return;
  bool is_our_trap = signal == SIGTRAP && take_trap(thread, &info);
  invocation_check_mask(thread, is_our_trap);
  if (is_our_trap)
    return;
  // Only a traced thread is woken by a signal that it ignores.
  restart_at_stop(&thread->restart, signal, &invocation_registers(thread)->general);
  thread->signal = signal;
  thread->signal_is_quiet = true;
  if (signal == thread->passing_signal) {
    thread->passing_signal = 0;
    return;
  }
  if (thread->role != ROLE_THREAD || debuggee->phase != DEBUGGEE_ATTACHED || debuggee->awaits_exec)
    return;
  events_send(debuggee, sonde_DebugRecord_DEBUG_RECORD_SIGNAL_RECEIVED, sonde_DebugSignal_fields,
              &(sonde_DebugSignal){debuggee->pid, thread->tid, (uint32_t)signal});
  uint32_t holders = 0;
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    if (!watcher->is_detaching && (watcher->options.stop_signals & SIGNAL_BIT(signal)))
      holders |= watcher->bit;
  if (holders) {
    thread->signal_is_quiet = false;
    thread->report.signal_code = info.si_code;
    suspend_for(thread, sonde_DebugStopReason_DEBUG_STOP_SIGNAL, holders, false);
  }
}

static void thread_interrupted(struct invocation *thread, int signal) {
  thread->is_job_stopped = signal != SIGTRAP;
  // The interruption overtook a trap, which would kill the thread if it were detached now.
  if (trap_is_queued(thread->tid)) {
    debug_ptrace(PTRACE_CONT, thread->tid, 0, 0);
    thread->state = INVOCATION_STOPPING;
    thread->stopping_since_ns = clock_now_ns();
    return;
  }
  invocation_check_mask(thread, false);
  if (!thread->is_job_stopped)
    restart_at_stop(&thread->restart, 0, &invocation_registers(thread)->general);
}

static enum invocation_role child_role(struct invocation *parent, int event) {
  uint64_t flags;
  if (!cpu_clone_flags(parent->tid, invocation_registers(parent), &flags))
    flags = event == PTRACE_EVENT_FORK    ? 0
            : event == PTRACE_EVENT_VFORK ? CLONE_VM
                                          : CLONE_VM | CLONE_THREAD;
  return !(flags & CLONE_VM) || parent->role == ROLE_DETACHING ? ROLE_DETACHING
         : flags & CLONE_THREAD                                ? parent->role
                                                               : ROLE_VFORK_CHILD;
}

// With no memory to follow a thread, the sessions end: it would die of their breakpoints, and a
// process with no thread left would seem to have exited.
static struct invocation *thread_follow(struct debuggee *debuggee, uint32_t tid,
                                        enum invocation_role role) {
  struct invocation *thread;
  int result = invocation_new(debuggee, tid, role, &thread);
  if (result == 0)
    return thread;
  if (result == -ENOMEM && role != ROLE_DETACHING) {
    if (debuggee->sites.table)
      site_table_restore(debuggee->sites.table, debuggee->sites.memory_fd);
    watchers_run_out_of_memory(debuggee);
  }
  untracked_release(tid);
  return NULL;
}

static void thread_made_child(struct invocation *parent, int event) {
  struct debuggee *debuggee = parent->debuggee;
  unsigned long message = 0;
  parent->is_in_vfork = event == PTRACE_EVENT_VFORK;
  debug_ptrace(PTRACE_GETEVENTMSG, parent->tid, 0, (uintptr_t)&message);
  uint32_t tid = (uint32_t)message;
  if (!tid || table_get(&debuggee->by_tid, tid) || debug_kill(tid, 0, 0) == -ESRCH)
    return;
  enum invocation_role role = child_role(parent, event);
  if (role == ROLE_DETACHING && parent->role != ROLE_DETACHING && debuggee->sites.table) {
    AUTO_CLOSE int memory_fd = debug_memory_open(tid);
    site_table_restore(debuggee->sites.table, memory_fd);
  }
  struct invocation *child = thread_follow(debuggee, tid, role);
  if (!child)
    return;
  child->holders = role == ROLE_THREAD ? parent->holders : 0;
  invocation_announce(child, sonde_DebugRecord_DEBUG_RECORD_INVOCATION_REGISTERED);
  // The child's first stop may have been reaped before anyone was watching for it.
  siginfo_t info;
  if (debug_ptrace(PTRACE_GETSIGINFO, tid, 0, (uintptr_t)&info) == 0)
    stops_handle_status(debuggee, tid, W_STOPCODE(info.si_code));
}

// Whichever thread made the call is now the only one, and has the id of the process.
static void process_execed(struct debuggee *debuggee) {
  unsigned long former_tid = 0;
  debug_ptrace(PTRACE_GETEVENTMSG, debuggee->pid, 0, (uintptr_t)&former_tid);
  const struct invocation *former = table_get(&debuggee->by_tid, former_tid);
  uint32_t holders = former ? former->holders | former->step.owner : 0;
  bool is_reported = debuggee->awaits_exec || (former && former->step.owner);
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    invocation_announce(thread, sonde_DebugRecord_DEBUG_RECORD_INVOCATION_UNREGISTERED);
    if (thread->role == ROLE_THREAD)
      invocation_free(thread);
    else
      thread->role = ROLE_DETACHING;
  }
  breakpoints_forget_program(debuggee);
  images_clear(debuggee);
  sites_close(&debuggee->sites);
  struct invocation *thread = thread_follow(debuggee, debuggee->pid, ROLE_THREAD);
  if (!thread)
    return;
  thread->state = INVOCATION_STOPPED;
  thread->stop = STOP_IN_CALL;
  if (debuggee->phase != DEBUGGEE_ATTACHED)
    return;
  invocation_announce(thread, sonde_DebugRecord_DEBUG_RECORD_INVOCATION_REGISTERED);
  sites_open(&debuggee->sites, debuggee->pid, debuggee->pid);
  for (EACH(struct watcher, watcher, &debuggee->watchers)) {
    bool stops = debuggee->awaits_exec ? watcher->options.suspend : watcher->options.stop_at_exec;
    if (stops && !watcher->is_detaching) {
      holders |= watcher->bit;
      is_reported = true;
    }
  }
  thread->holders = holders;
  if (is_reported)
    thread->report.reason = sonde_DebugStopReason_DEBUG_STOP_EXEC;
  debuggee->is_held = debuggee->awaits_exec;
  debuggee->awaits_exec = false;
  watchers_check_ready(debuggee);
}

static void thread_stopped(struct invocation *thread, int event, int signal) {
  thread->state = INVOCATION_STOPPED;
  thread->stop = event == PTRACE_EVENT_STOP            ? STOP_PLAIN
                 : event || signal == SYSTEM_CALL_STOP ? STOP_IN_CALL
                                                       : STOP_DELIVERY;
  thread->has_registers = thread->is_in_vfork = thread->is_before_access = false;
  invocation_restore_mask(thread);
  if (thread->debuggee->passer == thread)
    thread->debuggee->passer = NULL;
  switch (event) {
  case 0:
    if (signal == SYSTEM_CALL_STOP)
      thread->passed_pc = 0;
    else
      thread_signalled(thread, signal);
    break;
  case PTRACE_EVENT_STOP:
    thread_interrupted(thread, signal);
    break;
  case PTRACE_EVENT_CLONE:
  case PTRACE_EVENT_FORK:
  case PTRACE_EVENT_VFORK:
    thread_made_child(thread, event);
    break;
  case PTRACE_EVENT_EXEC:
    thread->role = ROLE_DETACHING;
    break;
  default:
    break;
  }
  if (thread->state != INVOCATION_STOPPED)
    return;
  invocation_end_sequence(thread);
  if (!thread->is_before_access)
    invocation_forget_touches(thread);
}

void stops_handle_status(void *context, uint32_t tid, int status) {
  struct debuggee *debuggee = context;
  struct invocation *thread = table_get(&debuggee->by_tid, tid);
  debuggee_wake(debuggee);
  if (thread && invocation_take_restart_status(thread, status))
    return;
  if (!WIFSTOPPED(status)) {
    debuggee->watches_leader &= tid != debuggee->pid;
    if (!thread || thread->role == ROLE_THREAD)
      debuggee->last_exit_status = status;
    if (thread) {
      invocation_announce(thread, sonde_DebugRecord_DEBUG_RECORD_INVOCATION_UNREGISTERED);
      invocation_free(thread);
    }
  } else if (tid == debuggee->pid && status >> 16 == PTRACE_EVENT_EXEC) {
    process_execed(debuggee);
  } else if (thread || (thread = thread_follow(debuggee, tid, ROLE_THREAD))) {
    thread_stopped(thread, status >> 16, WSTOPSIG(status));
  }
}

static int stop_report(struct invocation *thread) {
  sonde_DebugStop stop = {.reason = thread->report.reason,
                          .has_invocation = true,
                          .breakpoints_count = thread->report.breakpoint_count,
                          .signal_code = thread->report.signal_code};
  bool with_stack = false;
  for (EACH(struct watcher, watcher, &thread->debuggee->watchers))
    with_stack |= !watcher->options.without_stacks;
  if (frames_describe(thread, with_stack, &stop.invocation) < 0)
    return -EAGAIN;
  if (stop.reason == sonde_DebugStopReason_DEBUG_STOP_SIGNAL)
    stop.signal = (uint32_t)thread->signal;
  for (EACH(struct invocation, other, &thread->debuggee->invocations))
    stop.is_followed |= other != thread && other->report.reason;
  memcpy(stop.breakpoints, thread->report.breakpoints, sizeof stop.breakpoints);
  stop.registers.size = sizeof thread->registers;
  memcpy(stop.registers.bytes, invocation_registers(thread), sizeof thread->registers);
  events_send(thread->debuggee, sonde_DebugRecord_DEBUG_RECORD_STOPPED, sonde_DebugStop_fields,
              &stop);
  stop_count++;
  return 0;
}

int stops_report(struct debuggee *debuggee) {
  for (EACH(struct invocation, thread, &debuggee->invocations)) {
    if (!thread->report.reason)
      continue;
    if (thread->state == INVOCATION_STOPPED && stop_report(thread) < 0)
      return -EAGAIN;
    memset(&thread->report, 0, sizeof thread->report);
  }
  return 0;
}
