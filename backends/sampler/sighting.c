#include "backends/sampler/sighting.h"

#include "backends/sampler/arch.h"
#include "base/clock.h"
#include "base/file.h"
#include "profile/stack_copy.h"
#include <errno.h>

// The line is "running", or a system call's number, its arguments if there is one, sp and pc.
static int read_registers(uint32_t pid, uint32_t tid, struct unwind_registers *registers) {
  char text[256];
  ssize_t length = file_read_text(text, sizeof text, "/proc/%u/task/%u/syscall", pid, tid);
  if (length < 0)
    return (int)length;
  uint64_t values[SYSTEM_CALL_ARGUMENTS + 2];
  size_t count = 0;
  for (char *at = strchr(text, ' '); at && *at == ' ' && count < ARRAY_SIZE(values);)
    values[count++] = strtoull(at, &at, 16);
  if (count < 2)
    return -EBUSY;
  arch_registers_from_sp_pc(registers, values[count - 2], values[count - 1]);
  // vfork keeps its return address in one of them.
  for (size_t i = 0; i + 2 < count; i++) {
    registers->value[arch_argument_registers[i]] = values[i];
    registers->known |= UINT64_C(1) << arch_argument_registers[i];
  }
  return 0;
}

static void read_state(uint32_t pid, uint32_t tid, struct sighting *sighting) {
  struct proc_stat stat;
  int result = proc_thread_stat_read(pid, tid, &stat);
  *sighting = (struct sighting){.state = sonde_ThreadState_THREAD_SLEEPING};
  if (result < 0 && !proc_is_gone(result))
    sighting->state = sonde_ThreadState_THREAD_WAITING;
  else if (result < 0 || stat.state == 'Z' || stat.state == 'X')
    sighting->kind = SIGHTING_GONE;
  else if (stat.is_kernel_thread)
    sighting->kind = SIGHTING_KERNEL_THREAD;
  else if (stat.state == 'R')
    sighting->kind = SIGHTING_NOT_BLOCKED;
  else if (stat.state == 'D')
    sighting->state = sonde_ThreadState_THREAD_DISK_WAIT;
  else if (stat.state == 'T' || stat.state == 't')
    sighting->state = sonde_ThreadState_THREAD_STOPPED;
}

int sighting_take(struct lookout *lookout, uint32_t pid, uint32_t tid, struct sighting *sighting) {
  struct sighting taken;
  struct raw_sample raw = {.user_state = USER_STATE_NATIVE};
  uint64_t start_ns = clock_now_ns();
  read_state(pid, tid, &taken);
  int result =
      taken.kind == SIGHTING_BLOCKED ? read_registers(pid, tid, &raw.user.registers) : -ENODATA;
  if (result == -EBUSY)
    taken.kind = SIGHTING_NOT_BLOCKED;
  else if (result == 0 && !raw.user.registers.pc) // such as io_uring's workers
    taken.kind = SIGHTING_KERNEL_THREAD;
  else if (result == 0)
    result = stack_copy(tid, lookout->stack_bytes, &raw);
  taken.start_ns = start_ns;
  taken.end_ns = clock_now_ns();

  struct thread *thread =
      taken.kind == SIGHTING_BLOCKED ? tracker_thread(lookout->tracker, pid, tid) : NULL;
  struct stack stack = {.truncation = result == -EACCES || result == -EPERM
                                          ? TRUNCATION_NOT_PERMITTED
                                          : TRUNCATION_NOT_SEEN};
  if (thread && result == 0 &&
      walker_walk(lookout->walker, lookout->tracker, thread, &raw, &stack) < 0)
    return -EAGAIN;
  if (thread)
    taken.stack = profile_stream_hold(lookout->stream, &stack);
  *sighting = taken;
  return 0;
}
