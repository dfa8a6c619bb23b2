#include "profile/stack_copy.h"

#include "base/clock.h"
#include "helper/call.h"
#include "process/tracee.h"
#include "proto/request_limits.h"

struct touch {
  uint64_t tid, start, end;
};

static int touch_serve(struct helper_data *request, struct helper_data *answer UNUSED) {
  const struct touch *touch = (const void *)request->bytes.data;
  for (uint64_t at = touch->start; at < touch->end; at += 4 * KIB)
    tracee_read((uint32_t)touch->tid, at, &(char){0}, 1);
  return 0;
}

void stack_touch(struct thread *thread, const struct raw_sample *sample) {
  uint64_t now_ns = clock_now_ns();
  if (now_ns - thread->touched_ns < thread->touch_pause_ns)
    return;
  thread->touched_ns = now_ns;
  thread->touch_pause_ns = MIN(2 * thread->touch_pause_ns + NS_PER_MS, NS_PER_S);

  uint64_t sp = arch_stack_pointer(&sample->user.registers);
  struct touch touch = {thread->tid, sp + sample->user.stack_size, sp + LIMIT_STACK_COPY_BYTES};
  if (touch.start < touch.end)
    helper_call_start(
        NULL,
        &(struct helper_request){touch_serve, &touch, sizeof touch,
                                 helper_key(HELPER_KEY_PROCESS, thread->process->pid)},
        NULL);
}
