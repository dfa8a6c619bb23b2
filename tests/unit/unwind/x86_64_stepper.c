#include "stepper.h"

#include <signal.h>
#include <sys/ptrace.h>

uint64_t stepper_return_address(const struct unwind_registers *registers, uint64_t top) {
  (void)registers;
  return top;
}

bool stepper_saw_call(const struct unwind_registers *before, const struct unwind_registers *after,
                      uint64_t top) {
  return after->value[ARCH_SP] == before->value[ARCH_SP] - 8 && top - before->pc - 2 <= 13 &&
         after->pc != top;
}

bool stepper_pass_breakpoint(pid_t id) {
  siginfo_t info;
  return ptrace(PTRACE_GETSIGINFO, id, 0, &info) == 0 && info.si_signo == SIGTRAP &&
         info.si_code == SI_KERNEL;
}

void stepper_assist(pid_t id) {
  (void)id;
}
