#include "profile/blocked.h"

#include "base/file.h"
#include "process/procfs.h"

// The DWARF numbers of the registers that hold a system call's arguments.
#ifdef __x86_64__
static const unsigned argument_registers[] = {5, 4, 1, 10, 8, 9}; // rdi, rsi, rdx, r10, r8, r9
#else
static const unsigned argument_registers[] = {0, 1, 2, 3, 4, 5};
#endif

// The line is "running", or a system call's number, its arguments if there is one, sp and pc.
static int read_registers(uint32_t pid, uint32_t tid, struct unwind_registers *registers) {
  char text[256];
  ssize_t length = file_read_text(text, sizeof text, "/proc/%u/task/%u/syscall", pid, tid);
  if (length < 0)
    return (int)length;
  uint64_t values[ARRAY_SIZE(argument_registers) + 2];
  size_t count = 0;
  for (char *at = strchr(text, ' '); at && *at == ' ' && count < ARRAY_SIZE(values);)
    values[count++] = strtoull(at, &at, 16);
  if (count < 2)
    return -EBUSY;
  arch_registers_from_sp_pc(registers, values[count - 2], values[count - 1]);
  // vfork keeps its return address in one of them.
  for (size_t i = 0; i + 2 < count; i++) {
    registers->value[argument_registers[i]] = values[i];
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
