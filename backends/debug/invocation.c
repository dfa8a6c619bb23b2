#include "backends/debug/invocation.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/events.h"
#include "backends/debug/images.h"
#include "backends/debug/untracked.h"
#include "base/clock.h"
#include "process/reaper.h"
#include "process/thread_stop.h"
#include <errno.h>

enum {
  // A wait that began within this time is taken to have just begun.
  SHORT_RUN_MS = 5
};

// What an instruction can raise by itself, and what cannot be blocked.
static const uint64_t undeferrable = SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) |
                                     SIGNAL_BIT(SIGFPE) | SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGSYS) |
                                     SIGNAL_BIT(SIGKILL) | SIGNAL_BIT(SIGSTOP);

static void invocation_expect_stop(struct invocation *thread) {
  thread->state = thread->is_in_vfork ? INVOCATION_BLOCKED : INVOCATION_STOPPING;
  thread->stopping_since_ns = clock_now_ns();
}

static void restart_interrupt(struct restart *restart) {
  struct invocation *thread = CONTAINER_OF(restart, struct invocation, restart);
  invocation_interrupt(thread);
  debuggee_wake(thread->debuggee);
}

int invocation_new(struct debuggee *debuggee, uint32_t tid, enum invocation_role role,
                   struct invocation **made) {
  struct invocation *thread = malloc(sizeof *thread);
  if (!thread || table_put(&debuggee->by_tid, tid, thread) < 0) {
    free(thread);
    return -ENOMEM;
  }
  int result = tid == debuggee->pid ? 0 : reaper_trace(tid, debuggee->status_changed, debuggee);
  if (result < 0) {
    free(table_remove(&debuggee->by_tid, tid));
    return result;
  }
  *thread = (struct invocation){
      .debuggee = debuggee,
      .tid = tid,
      .role = role,
      .restart = {role == ROLE_THREAD ? debuggee->pid : tid, tid, restart_interrupt}};
  untracked_forget(tid);
  invocation_expect_stop(thread);
  list_append(&debuggee->invocations, &thread->link);
  debuggee->thread_count += role == ROLE_THREAD;
  *made = thread;
  return 0;
}

void invocation_announce(const struct invocation *thread, sonde_DebugRecord record) {
  if (thread->role == ROLE_THREAD)
    events_send(thread->debuggee, record, sonde_DebugInvocation_fields,
                &(sonde_DebugInvocation){.tid = thread->tid});
}

void invocation_free(struct invocation *thread) {
  struct debuggee *debuggee = thread->debuggee;
  invocation_cancel_step(thread);
  invocation_end_sequence(thread);
  restart_forget(&thread->restart);
  if (debuggee->passer == thread)
    debuggee->passer = NULL;
  if (thread->tid != debuggee->pid)
    reaper_untrace(thread->tid);
  debuggee->thread_count -= thread->role == ROLE_THREAD;
  table_remove(&debuggee->by_tid, thread->tid);
  list_remove(&thread->link);
  free(thread);
}

int invocation_find(struct debuggee *debuggee, uint32_t tid, struct invocation **thread,
                    struct error *error) {
  *thread = table_get(&debuggee->by_tid, tid);
  if (!*thread || (*thread)->role != ROLE_THREAD)
    return ERROR(error, -ESRCH, "process %u has no thread %u", debuggee->pid, tid);
  return 0;
}

int invocation_find_stopped(struct debuggee *debuggee, uint32_t tid, struct invocation **thread,
                            struct error *error) {
  int result = invocation_find(debuggee, tid, thread, error);
  if (result < 0)
    return result;
  if (!invocation_is_suspended(*thread))
    return ERROR(error, -EBUSY, "thread %u is running; suspend it first", tid);
  if ((*thread)->state != INVOCATION_STOPPED)
    return ERROR(error, -EBUSY, "thread %u is blocked in the kernel, and cannot stop yet", tid);
  return 0;
}

struct cpu_registers *invocation_registers(struct invocation *thread) {
  if (!thread->has_registers && registers_read(thread->tid, &thread->registers.general) < 0)
    thread->registers = (struct cpu_registers){0};
  thread->has_registers = true;
  return &thread->registers;
}

struct cpu_instruction invocation_next_instruction(struct invocation *thread) {
  const struct cpu_registers *registers = invocation_registers(thread);
  uint8_t code[CPU_INSTRUCTION_BYTES];
  size_t size = sites_read(&thread->debuggee->sites, cpu_pc(registers), code, sizeof code);
  return cpu_next_instruction(registers, cursor_make(code, size));
}

static struct cpu_watch wanted_watch(const struct invocation *thread, size_t slot) {
  const struct cpu_watch *watch = &thread->debuggee->watches[slot];
  return thread->role == ROLE_THREAD && watch->id != thread->touched[slot] ? *watch
                                                                           : (struct cpu_watch){0};
}

bool invocation_has_current_watches(const struct invocation *thread) {
  for (size_t i = 0; i < CPU_WATCH_SLOTS; i++)
    if (thread->watches[i].id != wanted_watch(thread, i).id)
      return false;
  return true;
}

void invocation_update_watches(struct invocation *thread) {
  if (invocation_has_current_watches(thread))
    return;
  for (size_t i = 0; i < CPU_WATCH_SLOTS; i++)
    thread->watches[i] = wanted_watch(thread, i);
  thread->has_had_watches = true;
  int result = cpu_watches_write(thread->tid, thread->watches);
  if (result < 0 && result != -ESRCH)
    thread->debuggee->watch_failure = result;
}

bool invocation_has_touched(const struct invocation *thread) {
  for (size_t i = 0; i < CPU_WATCH_SLOTS; i++)
    if (thread->touched[i])
      return true;
  return false;
}

void invocation_forget_touches(struct invocation *thread) {
  memset(thread->touched, 0, sizeof thread->touched);
}

void invocation_interrupt(struct invocation *thread) {
  if (thread->state != INVOCATION_RUNNING)
    return;
  if (clock_now_ns() - thread->resumed_ns > SHORT_RUN_MS * NS_PER_MS)
    restart_prepare(&thread->restart);
  debug_ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
  thread->is_released = false;
  invocation_expect_stop(thread);
}

bool invocation_take_restart_status(struct invocation *thread, int status) {
  enum restart_step step = restart_take_status(&thread->restart, status);
  if (step == RESTART_NOT_TAKEN) {
    thread->is_released = false;
    return false;
  }
  if (step == RESTART_DONE && thread->is_released && thread_stop_detach(&thread->restart, 0) == 0) {
    invocation_free(thread);
    return true;
  }
  if (thread->state != INVOCATION_RUNNING)
    debug_ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
  debug_ptrace(step == RESTART_DONE ? PTRACE_CONT : PTRACE_SYSCALL, thread->tid, 0, 0);
  return true;
}

// The signal to pass to the request that restarts the thread.
static uintptr_t invocation_take_signal(struct invocation *thread) {
  int signal = thread->signal;
  thread->signal = 0;
  if (!signal)
    return 0;
  bool is_requeued = thread->has_saved_mask && !(SIGNAL_BIT(signal) & undeferrable);
  if (thread->stop != STOP_DELIVERY || is_requeued)
    thread->passing_signal = signal;
  if (thread->stop == STOP_DELIVERY)
    return (uintptr_t)signal;
  debug_kill(thread->debuggee->pid, thread->tid, (uint32_t)signal);
  return 0;
}

// If the request fails, the thread has been killed, and its exit is on the way.
static void invocation_go(struct invocation *thread, int request) {
  if (thread->signal)
    restart_before_signal(&thread->restart, thread->signal, &invocation_registers(thread)->general);
  debug_ptrace(request, thread->tid, 0, invocation_take_signal(thread));
  thread->has_step_flag = request == PTRACE_SINGLESTEP;
  thread->state = thread->is_in_vfork ? INVOCATION_BLOCKED : INVOCATION_RUNNING;
  thread->resumed_ns = clock_now_ns();
}

// Any other stop is in the middle of a call, or has let a job-control signal end it.
static bool invocation_restart_call(struct invocation *thread) {
  return thread->stop != STOP_IN_CALL && !thread->is_job_stopped &&
         restart_resume(&thread->restart, thread->signal, &invocation_registers(thread)->general);
}

void invocation_run(struct invocation *thread, int request) {
  invocation_go(thread, request == PTRACE_CONT && invocation_restart_call(thread) ? PTRACE_SYSCALL
                                                                                  : request);
}

void invocation_stop_again(struct invocation *thread) {
  debug_ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
  invocation_go(thread, PTRACE_CONT);
  invocation_expect_stop(thread);
}

static int mask_call(const struct invocation *thread, int request, uint64_t *mask) {
  return debug_ptrace(request, thread->tid, sizeof *mask, (uintptr_t)mask);
}

void invocation_defer_signals(struct invocation *thread) {
  thread->has_saved_mask =
      mask_call(thread, PTRACE_GETSIGMASK, &thread->saved_mask) == 0 &&
      mask_call(thread, PTRACE_SETSIGMASK, &(uint64_t){thread->saved_mask | ~undeferrable}) == 0;
}

void invocation_restore_mask(struct invocation *thread) {
  if (thread->has_saved_mask)
    mask_call(thread, PTRACE_SETSIGMASK, &thread->saved_mask);
  thread->has_saved_mask = false;
}

void invocation_check_mask(struct invocation *thread, bool has_trapped) {
  uint64_t mask;
  if (mask_call(thread, PTRACE_GETSIGMASK, &mask) < 0 || mask == thread->last_mask)
    return;
  if (has_trapped && (mask | SIGNAL_BIT(SIGTRAP)) == thread->last_mask)
    mask_call(thread, PTRACE_SETSIGMASK, &thread->last_mask);
  else
    thread->last_mask = mask;
}

void invocation_detach(struct invocation *thread) {
  restart_before_signal(&thread->restart, thread->signal, &invocation_registers(thread)->general);
  memset(thread->watches, 0, sizeof thread->watches);
  if (thread->has_had_watches)
    cpu_watches_write(thread->tid, thread->watches);
  thread->is_released = invocation_restart_call(thread);
  if (thread->is_released)
    invocation_go(thread, PTRACE_SYSCALL);
  else if (thread_stop_detach(&thread->restart, (int)invocation_take_signal(thread)) == 0)
    invocation_free(thread);
  else
    invocation_expect_stop(thread);
}

static struct sequence sequence_at(const struct sites *sites, uint64_t pc) {
  uint8_t code[2 * SEQUENCE_REACH_BYTES];
  uint64_t address = pc - SEQUENCE_REACH_BYTES;
  size_t size = sites_read(sites, address, code, sizeof code);
  if (!size) {
    address = pc & -(uint64_t)getpagesize();
    size = sites_read(sites, address, code, sizeof code);
  }
  return size ? cpu_sequence_at(pc, address, cursor_make(code, size)) : (struct sequence){0};
}

bool invocation_begin_sequence(struct invocation *thread) {
  if (!CPU_HAS_SEQUENCES)
    return false;
  struct debuggee *debuggee = thread->debuggee;
  struct sequence found = sequence_at(&debuggee->sites, cpu_pc(invocation_registers(thread)));
  thread->sequence = found;
  for (size_t i = 0; i < found.exit_count; i++)
    if (images_is_shared_code(debuggee, found.exits[i]) ||
        sites_acquire(&debuggee->sites, found.exits[i]) < 0) {
      thread->sequence.exit_count = i;
      invocation_end_sequence(thread);
      return false;
    }
  thread->sequence_since_ns = clock_now_ns();
  return found.exit_count;
}

void invocation_end_sequence(struct invocation *thread) {
  for (size_t i = 0; i < thread->sequence.exit_count; i++)
    sites_release(&thread->debuggee->sites, thread->sequence.exits[i]);
  thread->sequence = (struct sequence){0};
}

void invocation_plan_step(struct invocation *thread) {
  if (!thread->step.over_calls)
    return;
  const struct cpu_registers *registers = invocation_registers(thread);
  struct cpu_instruction next = invocation_next_instruction(thread);
  uint64_t after = cpu_pc(registers) + next.length;
  if (next.kind == INSTRUCTION_CALL && !images_is_shared_code(thread->debuggee, after) &&
      sites_acquire(&thread->debuggee->sites, after) == 0) {
    thread->step.goal = after;
    thread->step.goal_sp = cpu_sp(registers);
  }
}

void invocation_drop_goal(struct invocation *thread) {
  if (thread->step.goal)
    sites_release(&thread->debuggee->sites, thread->step.goal);
  thread->step.goal = 0;
  thread->step.awaits_handler = false;
}

void invocation_cancel_step(struct invocation *thread) {
  invocation_drop_goal(thread);
  thread->step = (struct step_plan){0};
}
