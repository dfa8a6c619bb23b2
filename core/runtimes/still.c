#include "runtimes/still.h"

#include "runtimes/memory.h"

#include "runtimes/capture.h"

size_t runtime_capture_still(const struct runtime_plan *plan, uint32_t tid,
                             const struct unwind_registers *registers, uint64_t thread_pointer,
                             struct runtime_entry *entries) {
  static struct runtime_memo memo;
  if (plan->kind == RUNTIME_NONE)
    return 0;
  struct runtime_progress progress = {registers->pc,
                                      registers->value[ARCH_SP],
                                      registers->known >> ARCH_FP & 1 ? registers->value[ARCH_FP]
                                                                      : 0,
                                      thread_pointer,
                                      tid,
                                      tid};
  runtime_memory_open(tid);
  int result = 0;
  for (size_t i = 0;
       i < RUNTIME_STEPS && progress.written < RUNTIME_ENTRIES && !(result & RUNTIME_CAPTURE_LAST);
       i++)
    result = runtime_capture_step(plan, &memo, &progress, &entries[progress.written]);
  return progress.written;
}
