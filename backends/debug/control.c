// The requests that say which threads run, and how far.
#include "backends/debug/requests.h"

#include "backends/debug/breakpoints.h"
#include "backends/debug/debug_system.h"
#include "backends/debug/frames.h"
#include "backends/debug/tracer_host.h"
#include "backends/debug/watcher.h"
#include <errno.h>

static int task_succeed(struct task *task) {
  debug_host->reply(task->call, NULL);
  return 0;
}

int control_detach(struct task *task, struct error *error UNUSED) {
  task->watcher->detach_call = task->call;
  watcher_detach(task->watcher);
  return 0;
}

int control_make_ready(struct task *task, struct error *error UNUSED) {
  task->watcher->is_ready = true;
  watchers_check_ready(task->debuggee);
  return task_succeed(task);
}

static int threads_check(struct task *task, const sonde_DebugThreads *request,
                         struct error *error) {
  int result = 0;
  struct invocation *thread;
  for (size_t i = 0; result == 0 && i < request->tids_count; i++)
    result = invocation_find(task->debuggee, request->tids[i], &thread, error);
  return result;
}

static void threads_apply(struct task *task, const uint32_t *tids, size_t count,
                          void (*apply)(struct task *task, struct invocation *thread)) {
  for (size_t i = 0; i < count; i++)
    apply(task, table_get(&task->debuggee->by_tid, tids[i]));
  for (EACH(struct invocation, thread, &task->debuggee->invocations))
    if (!count && thread->role == ROLE_THREAD)
      apply(task, thread);
}

static void thread_suspend(struct task *task, struct invocation *thread) {
  thread->holders |= task->watcher->bit;
  // Another session would never hear that its step had ended, so that one only waits.
  if (thread->step.owner == task->watcher->bit)
    invocation_cancel_step(thread);
}

int control_suspend(struct task *task, struct error *error) {
  const sonde_DebugThreads *request = (const void *)task->request;
  if (task->attempts)
    return task_succeed(task);
  int result = threads_check(task, request, error);
  if (result < 0)
    return result;
  threads_apply(task, request->tids, request->tids_count, thread_suspend);
  return -EAGAIN;
}

static int check_signal(uint32_t signal, struct error *error) {
  return signal < NSIG ? 0 : ERROR(error, -EINVAL, "%u is not a signal", signal);
}

static int deliveries_apply(struct task *task, const sonde_DebugDelivery *deliveries, size_t count,
                            struct error *error) {
  struct invocation *thread;
  for (size_t i = 0; i < count; i++) {
    int result = invocation_find_stopped(task->debuggee, deliveries[i].tid, &thread, error);
    if (result < 0 || (result = check_signal(deliveries[i].signal, error)) < 0)
      return result;
  }
  for (size_t i = 0; i < count; i++) {
    thread = table_get(&task->debuggee->by_tid, deliveries[i].tid);
    thread->signal = (int)deliveries[i].signal;
    thread->signal_is_quiet = false;
  }
  return 0;
}

static void thread_release(struct task *task UNUSED, struct invocation *thread) {
  thread->holders = 0;
}

static void thread_release_to_repeat(struct task *task, struct invocation *thread) {
  if (thread->passed_pc && breakpoints_has(task->debuggee, task->watcher->bit, thread->passed_pc))
    thread->passed_pc = 0;
  thread->holders = 0;
}

int control_resume(struct task *task, struct error *error) {
  const sonde_DebugThreads *request = (const void *)task->request;
  int result = threads_check(task, request, error);
  if (result == 0)
    result = deliveries_apply(task, request->deliveries, request->deliveries_count, error);
  if (result < 0)
    return result;
  threads_apply(task, request->tids, request->tids_count,
                request->repeat_hits ? thread_release_to_repeat : thread_release);
  if (request->reply_may_wait)
    tracer_host_let_reply_wait(task->call);
  return task_succeed(task);
}

static int step_plan(struct invocation *thread, const sonde_DebugStep *request,
                     struct step_plan *plan, struct error *error) {
  struct frame_registers caller;
  int result;
  switch (request->kind) {
  case sonde_DebugStepKind_DEBUG_STEP_INSTRUCTION:
  case sonde_DebugStepKind_DEBUG_STEP_OVER:
    plan->over_calls = request->kind == sonde_DebugStepKind_DEBUG_STEP_OVER;
    plan->range_start = request->address;
    plan->range_end = request->end_address;
    return 0;
  case sonde_DebugStepKind_DEBUG_STEP_OUT:
    result = frames_registers(thread, MIN(request->frame, INT32_MAX) + 1, &caller, error);
    if (result < 0)
      return result;
    plan->goal = caller.values.pc;
    plan->goal_sp = caller.values.value[ARCH_SP];
    break;
  case sonde_DebugStepKind_DEBUG_STEP_TO:
    plan->goal = request->address;
    break;
  default:
    return ERROR(error, -EINVAL, "%d is not a kind of step", request->kind);
  }
  return breakpoints_take_site(thread->debuggee, plan->goal, false, error);
}

int control_step(struct task *task, struct error *error) {
  const sonde_DebugStep *request = (const void *)task->request;
  struct invocation *thread;
  struct step_plan plan = {.owner = task->watcher->bit,
                           .takes_signals = request->resume_others || request->end_address};
  int result = invocation_find_stopped(task->debuggee, request->tid, &thread, error);
  if (result == 0 && task->debuggee->is_held)
    return ERROR(error, -EBUSY, "process %u is held until every session has called MakeReady",
                 request->pid);
  if (result < 0 || (result = step_plan(thread, request, &plan, error)) < 0)
    return result;
  invocation_cancel_step(thread);
  thread->step = plan;
  result = deliveries_apply(task, request->deliveries, request->deliveries_count, error);
  if (result < 0) {
    invocation_cancel_step(thread);
    return result;
  }
  if (request->resume_others)
    threads_apply(task, NULL, 0, request->repeat_hits ? thread_release_to_repeat : thread_release);
  thread->holders = 0;
  thread->passed_pc = cpu_pc(invocation_registers(thread));
  invocation_plan_step(thread);
  if (request->reply_may_wait)
    tracer_host_let_reply_wait(task->call);
  return task_succeed(task);
}

int control_send_signal(struct task *task, struct error *error) {
  const sonde_DebugSignal *request = (const void *)task->request;
  struct invocation *thread;
  int result = check_signal(request->signal, error);
  if (result == 0 && request->tid)
    result = invocation_find(task->debuggee, request->tid, &thread, error);
  if (result < 0)
    return result;
  result = debug_kill(task->debuggee->pid, request->tid, request->signal);
  if (result < 0)
    return ERROR(error, result, "cannot signal process %u: %s", request->pid, strerror(-result));
  return task_succeed(task);
}

int control_set_stop_signals(struct task *task, struct error *error UNUSED) {
  const sonde_DebugStopSignals *request = (const void *)task->request;
  task->watcher->options.stop_signals = request->stop_signals;
  return task_succeed(task);
}
