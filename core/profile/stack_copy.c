#include "profile/stack_copy.h"

#include "base/clock.h"
#include "helper/memory.h"
#include "proto/request_limits.h"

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
