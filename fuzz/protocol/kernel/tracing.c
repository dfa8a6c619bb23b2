// ptrace, as the agent uses it: threads are seized.
#include "fuzz/protocol/kernel/kernel.h"

#include "sonde/backend.h"
#include <elf.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/wait.h>

void tracee_stop(struct task *task, int event, int signal, int code) {
  task->is_stopped = true;
  task->wants_interrupt = task->is_stepping = task->wants_call_stop = false;
  task->info = (siginfo_t){.si_signo = signal, .si_code = event ? event << 8 | signal : code};
  trace("task %d stops at %#llx: event %d, signal %d", task->tid, task->registers.rip, event,
        signal);
  task_report(task, W_STOPCODE(event << 8 | signal));
}

// Every instruction takes one byte, and the code is a loop.
void tracee_step(struct task *task) {
  uint8_t byte = 0;
  if (task->wants_call_stop) {
    tracee_stop(task, 0, SIGTRAP | 0x80, SIGTRAP | 0x80);
    return;
  }
  process_copy(task->leader, task->registers.rip++, &byte, NULL, 1);
  if (byte != 0xcc && task->registers.rip - CODE_START >= CODE_BYTES)
    task->registers.rip = CODE_START;
  if (task->tracer && (byte == 0xcc || task->is_stepping)) {
    tracee_stop(task, 0, SIGTRAP, byte == 0xcc ? SI_KERNEL : TRAP_TRACE);
  } else if (byte == 0xcc) {
    REQUIRE(kernel.may_leave_traces, "task %d died of a breakpoint that was left", task->tid);
    task_deliver(task, SIGTRAP);
  }
}

static long tracee_resume(struct task *task, long request, uintptr_t signal) {
  if (signal > 64)
    return -EIO;
  trace("task %d is resumed by request %ld", task->tid, request);
  task->is_stopped = task->has_status = false;
  task->is_stepping = request == PTRACE_SINGLESTEP;
  task->wants_call_stop = request == PTRACE_SYSCALL;
  if (request == PTRACE_DETACH) {
    task->tracer = NULL;
    task->wants_interrupt = false;
  }
  if (signal && task->status >> 16 == 0)
    task_deliver(task, (int)signal);
  kernel.activity++;
  return 0;
}

static long copy(void *to, const void *from, size_t size) {
  memcpy(to, from, size);
  return 0;
}

static long register_set(struct task *task, bool is_write, uintptr_t note, struct iovec *vector) {
  static const uint8_t floating_point[512];
  if (note != NT_PRSTATUS && note != NT_PRFPREG)
    return -ENODEV;
  vector->iov_len =
      MIN(vector->iov_len, note == NT_PRSTATUS ? sizeof task->registers : sizeof floating_point);
  if (note != NT_PRSTATUS)
    return is_write ? 0 : copy(vector->iov_base, floating_point, vector->iov_len);
  return is_write ? copy(&task->registers, vector->iov_base, vector->iov_len)
                  : copy(vector->iov_base, &task->registers, vector->iov_len);
}

static long stopped_request(struct task *task, long request, uintptr_t address, uintptr_t data) {
  void *pointer = (void *)data;
  size_t slot = (address - offsetof(struct user, u_debugreg)) / sizeof(uint64_t);
  switch (request) {
  case PTRACE_CONT:
  case PTRACE_LISTEN:
  case PTRACE_SINGLESTEP:
  case PTRACE_SYSCALL:
  case PTRACE_DETACH:
    return tracee_resume(task, request, data);
  case PTRACE_GETREGS:
    return copy(pointer, &task->registers, sizeof task->registers);
  case PTRACE_SETREGS:
    return copy(&task->registers, pointer, sizeof task->registers);
  case PTRACE_GETREGSET:
  case PTRACE_SETREGSET:
    return register_set(task, request == PTRACE_SETREGSET, address, pointer);
  case PTRACE_GETSIGINFO:
    return copy(pointer, &task->info, sizeof task->info);
  case PTRACE_SETSIGINFO:
    return copy(&task->info, pointer, sizeof task->info);
  case PTRACE_GETSIGMASK:
    return copy(pointer, &task->mask, sizeof task->mask);
  case PTRACE_SETSIGMASK:
    return copy(&task->mask, pointer, sizeof task->mask);
  case PTRACE_GETEVENTMSG:
    return copy(pointer, &task->message, sizeof task->message);
  case PTRACE_PEEKSIGINFO:
    return 0;
  case PTRACE_PEEKTEXT:
  case PTRACE_PEEKDATA:
    return process_copy(task->leader, address, pointer, NULL, 8) == 8 ? 0 : -EIO;
  case PTRACE_PEEKUSER:
    return slot < 8 ? copy(pointer, &task->debug_registers[slot], 8) : -EIO;
  case PTRACE_POKEUSER:
    require_right(SONDE_RIGHT_DEBUG, "set a debug register");
    return slot < 8 ? copy(&task->debug_registers[slot], &data, 8) : -EIO;
  default:
    return -EIO;
  }
}

long tracee_request(long request, int tid, uintptr_t address, uintptr_t data) {
  struct task *task = task_find(tid);
  if (!task)
    return refuse(ESRCH);
  if (request == PTRACE_SEIZE) {
    require_right(SONDE_RIGHT_DEBUG, "trace a thread");
    // The agent's own machinery is modelled only as far as the agent uses it.
    enum program program = task->leader->program;
    if (task->tracer || task->life != TASK_ALIVE ||
        (program != PROGRAM_TARGET && program != PROGRAM_MISSING && program != PROGRAM_EXECUTOR))
      return refuse(EPERM);
    trace("task %d is seized", tid);
    task->tracer = kernel.current;
    task->options = data;
    return 0;
  }
  if (task->tracer == kernel.current && request == PTRACE_INTERRUPT) {
    task->wants_interrupt = true;
    kernel.activity++;
    return 0;
  }
  if (task->tracer != kernel.current || !task->is_stopped || task->is_killed)
    return refuse(ESRCH);
  return libc_result(stopped_request(task, request, address, data));
}

STAND_IN(long, ptrace, enum __ptrace_request request, ...) {
  va_list list;
  va_start(list, request);
  int tid = va_arg(list, int);
  uintptr_t address = va_arg(list, uintptr_t), data = va_arg(list, uintptr_t);
  va_end(list);
  return tracee_request(request, tid, address, data);
}
