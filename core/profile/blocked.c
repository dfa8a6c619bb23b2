#include "profile/blocked.h"

#include "process/procfs.h"
#include "process/waits.h"

// The DWARF numbers of the registers that hold a system call's arguments.
#ifdef __x86_64__
static const unsigned argument_registers[] = {5, 4, 1, 10, 8, 9}; // rdi, rsi, rdx, r10, r8, r9
#else
static const unsigned argument_registers[] = {0, 1, 2, 3, 4, 5};
#endif

static int read_registers(uint32_t pid, uint32_t tid, struct unwind_registers *registers) {
  struct blocked_call blocked;
  int result = blocked_call_read(pid, tid, &blocked);
  if (result != 0)
    return result;
  arch_registers_from_sp_pc(registers, blocked.sp, blocked.pc);
  // vfork keeps its return address in one of them.
  for (size_t i = 0; blocked.call.number >= 0 && i < ARRAY_SIZE(argument_registers); i++) {
    registers->value[argument_registers[i]] = blocked.call.arguments[i];
    registers->known |= UINT64_C(1) << argument_registers[i];
  }
  return 0;
}

static void read_state(uint32_t pid, uint32_t tid, struct blocked_thread *thread) {
  struct proc_stat stat;
  int result = proc_thread_stat_read(pid, tid, &stat);
  *thread = (struct blocked_thread){BLOCKED_WAITING, sonde_ThreadState_THREAD_SLEEPING};
  if (result < 0 && !proc_is_gone(result))
    thread->state = sonde_ThreadState_THREAD_WAITING;
  else if (result < 0 || stat.state == 'Z' || stat.state == 'X')
    thread->kind = BLOCKED_GONE;
  else if (stat.is_kernel_thread)
    thread->kind = BLOCKED_KERNEL_THREAD;
  else if (stat.state == 'R')
    thread->kind = BLOCKED_NOT;
  else if (stat.state == 'D')
    thread->state = sonde_ThreadState_THREAD_DISK_WAIT;
  else if (stat.state == 'T' || stat.state == 't')
    thread->state = sonde_ThreadState_THREAD_STOPPED;
}

void blocked_thread_read(uint32_t pid, uint32_t tid, struct blocked_thread *thread) {
  read_state(pid, tid, thread);
  if (thread->kind != BLOCKED_WAITING)
    return;
  thread->result = read_registers(pid, tid, &thread->registers);
  if (thread->result == -EBUSY)
    thread->kind = BLOCKED_NOT;
  else if (thread->result == 0 && !thread->registers.pc) // such as io_uring's workers
    thread->kind = BLOCKED_KERNEL_THREAD;
}

enum truncation blocked_truncation(int result) {
  return result == -EACCES || result == -EPERM ? TRUNCATION_NOT_PERMITTED
         : result == -ETIMEDOUT                ? TRUNCATION_TIMED_OUT
                                               : TRUNCATION_NOT_SEEN;
}
