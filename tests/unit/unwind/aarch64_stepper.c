#include "stepper.h"

#include <elf.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

enum {
  ZERO_REGISTER = 31
};

uint64_t stepper_return_address(const struct unwind_registers *registers, uint64_t top) {
  (void)top;
  return registers->value[ARCH_RETURN_ADDRESS];
}

bool stepper_saw_call(const struct unwind_registers *before, const struct unwind_registers *after,
                      uint64_t top) {
  uint64_t link = stepper_return_address(after, top);
  return link == before->pc + 4 && after->pc != link && after->pc != before->pc;
}

static void transfer(unsigned request, pid_t id, struct user_regs_struct *user) {
  ptrace(request, id, NT_PRSTATUS, &(struct iovec){user, sizeof *user});
}

bool stepper_pass_breakpoint(pid_t id) {
  siginfo_t info;
  if (ptrace(PTRACE_GETSIGINFO, id, 0, &info) < 0 || info.si_signo != SIGILL)
    return false;
  struct user_regs_struct user = {0};
  transfer(PTRACE_GETREGSET, id, &user);
  user.pc += 4;
  transfer(PTRACE_SETREGSET, id, &user);
  return true;
}

// Each step clears the mark that an exclusive load has left, so the store after it always fails. It
// is made here instead, unless another task's has come between.
void stepper_assist(pid_t id) {
  static pid_t last_loader;
  struct user_regs_struct user = {0};
  transfer(PTRACE_GETREGSET, id, &user);
  uint32_t word = (uint32_t)ptrace(PTRACE_PEEKTEXT, id, user.pc, 0);
  if ((word & 0x3fe00000) == 0x08400000)
    last_loader = id;
  if ((word & 0x3fe00000) != 0x08000000 || last_loader != id)
    return;
  unsigned source = word & 31, base = word >> 5 & 31, status = word >> 16 & 31;
  uint64_t value = source == ZERO_REGISTER ? 0 : user.regs[source];
  uint64_t address = base == ARCH_SP ? user.sp : user.regs[base];
  size_t size = 1U << (word >> 30);
  process_vm_writev(id, &(struct iovec){&value, size}, 1, &(struct iovec){(void *)address, size}, 1,
                    0);
  if (status != ZERO_REGISTER)
    user.regs[status] = 0;
  user.pc += 4;
  transfer(PTRACE_SETREGSET, id, &user);
}
