#include "backends/debug/queued_trap.h"

#include "backends/debug/cpu.h"
#include "backends/debug/debug_system.h"

bool trap_is_queued(uint32_t tid) {
  siginfo_t queued[16];
  struct __ptrace_peeksiginfo_args range = {.nr = ARRAY_SIZE(queued)};
  for (;; range.off += ARRAY_SIZE(queued)) {
    int count = debug_ptrace(PTRACE_PEEKSIGINFO, tid, (uintptr_t)&range, (uintptr_t)queued);
    for (int i = 0; i < count; i++) {
      uint64_t blocked = 0;
      if (queued[i].si_signo == SIGTRAP && cpu_trap_of(&queued[i]) != CPU_TRAP_NONE)
        return debug_ptrace(PTRACE_GETSIGMASK, tid, sizeof blocked, (uintptr_t)&blocked) == 0 &&
               !(blocked >> (SIGTRAP - 1) & 1);
    }
    if (count < (int)ARRAY_SIZE(queued))
      return false;
  }
}
