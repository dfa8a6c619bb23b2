#include "backends/interrupter/arch.h"

#include <errno.h>

enum {
  KERNEL_ERESTARTNOHAND = 514
};

long arch_interrupted_call(const struct user_regs_struct *registers) {
  return (long)registers->rax == -EINTR ? (long)registers->orig_rax : -1;
}

bool arch_repeat_call(uint32_t tid UNUSED, int signal UNUSED, struct user_regs_struct *registers) {
  registers->rax = (unsigned long long)-KERNEL_ERESTARTNOHAND;
  return true;
}
