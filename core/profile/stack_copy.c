#include "profile/stack_copy.h"

#include "base/clock.h"
#include "helper/memory.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <sys/uio.h>

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to it
int stack_copy(uint32_t tid, uint8_t *bytes, struct raw_sample *sample) {
  uintptr_t sp = arch_stack_pointer(&sample->user.registers);
  struct iovec ours = {bytes, LIMIT_STACK_COPY_BYTES}, theirs = {(void *)sp, ours.iov_len};
  ssize_t copied = process_vm_readv((pid_t)tid, &ours, 1, &theirs, 1, 0);
  sample->user.stack = bytes;
  sample->user.stack_size = (size_t)MAX(copied, 0);
  sample->stack_is_full = sample->user.stack_size == LIMIT_STACK_COPY_BYTES;
  return copied < 0 && errno != EFAULT ? -errno : 0;
}

void stack_touch(struct thread *thread, const struct raw_sample *sample) {
  uint64_t now_ns = clock_now_ns();
  if (now_ns - thread->touched_ns < thread->touch_pause_ns)
    return;
  thread->touched_ns = now_ns;
  thread->touch_pause_ns = MIN(2 * thread->touch_pause_ns + NS_PER_MS, NS_PER_S);

  struct memory_range pages[LIMIT_STACK_COPY_BYTES / (4 * KIB) + 1];
  uint64_t sp = arch_stack_pointer(&sample->user.registers);
  size_t count = 0;
  for (size_t at = sample->user.stack_size; at < LIMIT_STACK_COPY_BYTES; at += 4 * KIB)
    pages[count++] = (struct memory_range){sp + at, 1};
  if (count)
    memory_read_start(NULL, thread->process->pid, thread->tid, pages, count, NULL);
}
