#include "backends/interrupter/arch.h"

#include "process/aarch64_restart.h"

long arch_interrupted_call(const struct user_regs_struct *registers) {
  return restart_failed_call(registers);
}

bool arch_repeat_call(uint32_t tid, int signal, struct user_regs_struct *registers) {
  return restart_rewind(tid, registers) && !restart_yield_to_handler(tid, signal, registers);
}
