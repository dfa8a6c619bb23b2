#include "runtimes/still.h"

#include "runtimes/machine.h"
#include "runtimes/memory.h"

#include "runtimes/capture.h"

static uint64_t value_of(const struct unwind_registers *registers, unsigned number) {
  return registers->known >> number & 1 ? registers->value[number] : 0;
}

size_t runtime_capture_still(const struct runtime_plan *plan, uint32_t tid,
                             const struct unwind_registers *registers, uint64_t thread_pointer,
                             struct runtime_entry *entries) {
  static struct runtime_memo memo;
  if (plan->kind == RUNTIME_NONE)
    return 0;
  struct runtime_progress progress = {registers->pc,
                                      registers->value[ARCH_SP],
                                      value_of(registers, ARCH_FP),
                                      thread_pointer,
                                      tid,
                                      tid};
  for (unsigned i = 0; i < ARRAY_SIZE(progress.arguments); i++)
    progress.arguments[i] = value_of(registers, machine_argument_register(i));
  runtime_memory_open(tid);
  int result = 0;
  for (size_t i = 0;
       i < RUNTIME_STEPS && progress.written < RUNTIME_ENTRIES && !(result & RUNTIME_CAPTURE_LAST);
       i++)
    result = runtime_capture_step(plan, &memo, &progress, &entries[progress.written]);
  return progress.written;
}
