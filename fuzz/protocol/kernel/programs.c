// What the other processes do, by themselves and when the script says so.
#include "fuzz/protocol/kernel/kernel.h"

#include "backends/perftool/command_line.h"
#include "helper/helper.h"
#include <linux/perf_event.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

enum action {
  ACTION_SAMPLE,
  ACTION_RUN,
  ACTION_WRITE,
  ACTION_EXIT,
  ACTION_SIGNAL,
  ACTION_STALL,
  ACTION_SWITCH,
  ACTION_CLONE,
  ACTION_FORK,
  ACTION_EXEC,
  ACTION_END_THREAD,
  ACTION_WATCHED_ACCESS,
  ACTION_CLOSE,
  ACTION_MAP,
  ACTION_OWN,
  ACTION_COUNT,
};

static uint8_t scratch[64 * KIB];

static void process_exec(struct task *process, const char *name) {
  for (size_t i = 0; i < kernel.task_count; i++)
    if (kernel.tasks[i].leader == process && &kernel.tasks[i] != process)
      task_end(&kernel.tasks[i], 0);
  process_load(process);
  process->execs++;
  snprintf(process->comm, sizeof process->comm, "%s", name);
  events_exec(process);
  process->message = (unsigned long)process->tid;
  if (process->tracer && process->options & PTRACE_O_TRACEEXEC)
    tracee_stop(process, PTRACE_EVENT_EXEC, SIGTRAP, 0);
  kernel.activity++;
}

static void child_start(struct task *child) {
  ssize_t got = child->is_held ? file_read(child->gate, scratch, 1) : 1;
  if (got == -EAGAIN)
    return;
  if (got == 1 && child->program == PROGRAM_MISSING)
    file_write(child->gate, &(int){-ENOENT}, sizeof(int));
  if (got != 1 || child->program == PROGRAM_MISSING) {
    process_end(child, W_EXITCODE(127, 0));
    return;
  }
  file_unref(child->gate);
  child->gate = NULL;
  child->awaits_exec = false;
  process_exec(child, child->name);
}

void program_run(struct task *process) {
  if (process->awaits_exec) {
    child_start(process);
  } else if (process->program == PROGRAM_HELPER) {
    helper_run(process);
  } else if (process->program == PROGRAM_EXECUTOR) {
    executor_run(process);
  } else if (process->program == PROGRAM_RELAY && !process->has_answered) {
    struct file *passed[MAX_PASSED] = {0}; // its pipe
    queue_read(process->fds[HELPER_SOCKET_FD]->in, scratch, sizeof scratch, passed);
    process->fds[STDOUT_FILENO] = passed[0];
    process->has_answered = true;
  } else if (process->program == PROGRAM_PERF && !process->has_answered) {
    process->has_answered = true;
    file_write(process->fds[STDOUT_FILENO], "PERFILE2\x10\0\0\0\0\0\0", 16);
    file_write(process->fds[PERF_FD_ACKNOWLEDGE], "ack\n", 5);
  } else if ((process->program == PROGRAM_WATCHDOG &&
              file_read(process->fds[STDIN_FILENO], scratch, 1) == 0) ||
             (process->program == PROGRAM_RELAY &&
              node_find(GATOR_PATH "/enable")->content.data[0] == '0')) {
    process_end(process, 0);
  }
}

static void task_fork(struct task *task, bool is_thread) {
  struct task *process = task->leader;
  struct task *child = task_new(0, is_thread ? process : NULL, PROGRAM_TARGET, task->comm);
  if (!child)
    return;
  if (!is_thread)
    memcpy(child->memory, process->memory, MEMORY_BYTES);
  child->registers = task->registers;
  events_note(task, PERF_RECORD_FORK, child);
  if (!task->tracer || !(task->options & PTRACE_O_TRACECLONE))
    return;
  child->tracer = task->tracer;
  child->wants_interrupt = true;
  child->options = task->options;
  task->message = (unsigned long)child->tid;
  tracee_stop(task, is_thread ? PTRACE_EVENT_CLONE : PTRACE_EVENT_FORK, SIGTRAP, 0);
}

// The bytes are also sound records of perf's pipe format.
static void process_write(struct task *process, uint8_t detail) {
  static const uint8_t record[16] = {9, 0, 0, 0, 0, 0, sizeof record, 0, 'o', 'u', 't', '\n'};
  size_t size = detail & 0x80 ? sizeof scratch : detail / 2U + 1;
  for (size_t at = 0; at < size; at += sizeof record)
    memcpy(scratch + at, record, sizeof record);
  file_write(process->fds[detail & 1 ? STDERR_FILENO : STDOUT_FILENO], scratch, size);
}

static void target_act(struct task *task, enum action action, uint8_t detail) {
  if (action == ACTION_CLONE || action == ACTION_FORK) {
    task_fork(task, action == ACTION_CLONE);
  } else if (action == ACTION_EXEC && task == task->leader) {
    // An exec waits until the tracer has reaped the other threads.
    bool has_traced_threads = false;
    for (const struct task *other = kernel.tasks; other < kernel.tasks + kernel.task_count; other++)
      has_traced_threads |= other != task && other->leader == task && other->tracer;
    if (!has_traced_threads)
      process_exec(task, "target");
  } else if (action == ACTION_END_THREAD && task != task->leader) {
    task_end(task, 0);
  } else if (action == ACTION_WATCHED_ACCESS && task->tracer &&
             task->debug_registers[7] >> detail % 4 * 2 & 1) {
    task->debug_registers[6] = 1U << detail % 4;
    tracee_stop(task, 0, SIGTRAP, TRAP_HWBKPT);
  }
}

void task_act(struct task *task, uint8_t choice, uint8_t detail) {
  enum action action = choice % ACTION_COUNT;
  struct task *process = task->leader;
  if (task->life != TASK_ALIVE || task == kernel.agent)
    return;
  trace("task %d: action %d, %u", task->tid, action, detail);
  kernel.activity++;
  if (action == ACTION_STALL)
    task->is_stalled = !task->is_stalled;
  else if (action == ACTION_SIGNAL && detail % 64 + 1 == SIGKILL)
    task->is_killed = true;
  else if (action == ACTION_SIGNAL)
    task->signals |= UINT64_C(1) << detail % 64;
  if (task->is_stopped || task->is_stalled || task->wants_interrupt || task->is_killed ||
      process->awaits_exec)
    return;
  switch (action) {
  case ACTION_SAMPLE:
    events_sample(task, detail);
    break;
  case ACTION_RUN:
    for (unsigned i = 0; i <= detail && !task->is_stopped && task->life == TASK_ALIVE; i++)
      tracee_step(task);
    break;
  case ACTION_WRITE:
    process_write(process, detail);
    break;
  case ACTION_EXIT:
    kernel.may_leave_traces |=
        process->program == PROGRAM_HELPER || process->program == PROGRAM_RELAY;
    process_end(process, W_EXITCODE(detail, 0));
    break;
  case ACTION_SWITCH:
    task->is_sleeping = !task->is_sleeping;
    events_note(task, PERF_RECORD_SWITCH, task);
    break;
  case ACTION_CLOSE:
    if (process->program == PROGRAM_HELPER || process->program == PROGRAM_WATCHDOG ||
        (process->program == PROGRAM_RELAY && !process->has_answered))
      break;
    file_unref(process->fds[detail % 5]);
    process->fds[detail % 5] = NULL;
    break;
  case ACTION_MAP:
    events_note(task, PERF_RECORD_MMAP2, task);
    break;
  case ACTION_OWN:
    if (process->program == PROGRAM_EXECUTOR)
      executor_act(process, detail);
    else if (process->program != PROGRAM_WATCHDOG)
      file_read(process->fds[STDIN_FILENO], scratch, sizeof scratch);
    break;
  default:
    if (process->program == PROGRAM_TARGET)
      target_act(task, action, detail);
  }
}
