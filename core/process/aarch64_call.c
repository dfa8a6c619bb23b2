// On AArch64 the kernel decides on a restart before the stop, and by then has forgotten that the
// thread is in a call at all. The result has also replaced the first argument. So the tracer has to
// recognize the call, find the argument, and move the pc back itself.
#include "process/system_call.h"

#include "process/tracee.h"
#include <elf.h>
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define CALL_INSTRUCTION 0xd4000001U // svc #0

enum {
  CALL_REGISTER = 8,
  STATE_32_BIT = 0x10,
  SMALLEST_PAGE_BYTES = 4 * KIB,
  SIGNAL_FRAME_BYTES = 16 * KIB, // with the longest vectors
  LIBC_CANCEL_SIGNAL = 32,
  LIBC_SET_ID_SIGNAL = 33,
};

// A 32-bit thread has another layout, and is left with only the bit that says so.
int registers_read(uint32_t tid, struct user_regs_struct *registers) {
  struct iovec vector = {registers, sizeof *registers};
  if (ptrace(PTRACE_GETREGSET, (pid_t)tid, (void *)NT_PRSTATUS, &vector) < 0)
    return -errno;
  if (vector.iov_len != sizeof *registers)
    *registers = (struct user_regs_struct){.pstate = STATE_32_BIT};
  return 0;
}

int registers_write(uint32_t tid, const struct user_regs_struct *registers) {
  struct iovec vector = {(void *)registers, sizeof *registers};
  if (!registers_are_native(registers))
    return -EOPNOTSUPP;
  return ptrace(PTRACE_SETREGSET, (pid_t)tid, (void *)NT_PRSTATUS, &vector) < 0 ? -errno : 0;
}

bool registers_are_native(const struct user_regs_struct *registers) {
  return !(registers->pstate & STATE_32_BIT);
}

uint64_t registers_pc(const struct user_regs_struct *registers) {
  return registers->pc;
}

uint64_t registers_sp(const struct user_regs_struct *registers) {
  return registers->sp;
}

bool call_peek(const struct user_regs_struct *registers, struct system_call *call) {
  *call = (struct system_call){(long)registers->regs[CALL_REGISTER],
                               .result = (int64_t)registers->regs[0]};
  for (size_t i = 1; i < ARRAY_SIZE(call->arguments); i++)
    call->arguments[i] = registers->regs[i];
  return registers_are_native(registers);
}

// A return from a handler looks like one from the call that it broke into, but leaves these very
// registers behind in its frame.
static bool has_left_handler(uint32_t tid, const struct user_regs_struct *registers) {
  uint8_t below[SIGNAL_FRAME_BYTES + SMALLEST_PAGE_BYTES];
  uint64_t start = (registers->sp - SIGNAL_FRAME_BYTES) & -(uint64_t)SMALLEST_PAGE_BYTES;
  for (; start < registers->sp; start += SMALLEST_PAGE_BYTES)
    if (tracee_read(tid, start, below, registers->sp - start))
      return memmem(below, registers->sp - start, registers,
                    offsetof(struct user_regs_struct, pstate));
  return false;
}

// The kernel still has it, but tells only of a stop whose signal information is that of a call.
// /proc would need the call's number written back, and that makes newer kernels drop their copy.
static bool first_argument_read(uint32_t tid, uint64_t *argument) {
  siginfo_t real, of_call = {.si_signo = SIGTRAP, .si_code = SIGTRAP | PTRACE_EVENT_SECCOMP << 8};
  struct __ptrace_syscall_info call = {0};
  if (ptrace(PTRACE_GETSIGINFO, (pid_t)tid, NULL, &real) < 0 ||
      ptrace(PTRACE_SETSIGINFO, (pid_t)tid, NULL, &of_call) < 0)
    return false;
  ptrace(PTRACE_GET_SYSCALL_INFO, (pid_t)tid, sizeof call, &call);
  ptrace(PTRACE_SETSIGINFO, (pid_t)tid, NULL, &real);
  *argument = call.seccomp.args[0];
  return call.op == PTRACE_SYSCALL_INFO_SECCOMP && *argument != -(uint64_t)EINTR;
}

static bool descriptor_is(uint32_t tid, uint64_t fd, const char *kind) {
  char name[32];
  tracee_file_name(tid, fd, name, sizeof name);
  return strcmp(name, kind) == 0;
}

// A handler on a stack of its own leaves no frame that we can find, and then the kernel's copy of
// the argument is whatever that handler left in x0.
static bool argument_is_credible(uint32_t tid, long call, uint64_t argument) {
  static const uint64_t never_in_a_wait =
      SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) | SIGNAL_BIT(SIGFPE) |
      SIGNAL_BIT(SIGABRT) | SIGNAL_BIT(LIBC_CANCEL_SIGNAL) | SIGNAL_BIT(LIBC_SET_ID_SIGNAL);
  if (call == SYS_epoll_pwait || call == SYS_epoll_pwait2)
    return descriptor_is(tid, argument, "anon_inode:[eventpoll]");
  if (call == SYS_io_uring_enter)
    return descriptor_is(tid, argument, "anon_inode:[io_uring]");
  return !(tracee_signals(tid).handled & ~never_in_a_wait);
}

// A call such as epoll_pwait still has its own mask in force. A signal that only this mask lets
// through has to wait for the repeated call, which it then interrupts.
static void own_mask_restore(uint32_t tid) {
  uint64_t mask;
  if (ptrace(PTRACE_GETSIGMASK, (pid_t)tid, sizeof mask, &mask) == 0)
    ptrace(PTRACE_SETSIGMASK, (pid_t)tid, sizeof mask, &mask);
}

// False if the result may be a signal handler's doing, which the program has to see.
bool call_confirm(uint32_t tid, const struct user_regs_struct *registers,
                  struct system_call *call) {
  uint32_t instruction;
  return tracee_read(tid, registers->pc - sizeof instruction, &instruction, sizeof instruction) &&
         instruction == CALL_INSTRUCTION && !has_left_handler(tid, registers) &&
         first_argument_read(tid, &call->arguments[0]) &&
         argument_is_credible(tid, call->number, call->arguments[0]);
}

bool call_can_be_confirmed(uint32_t tid, const struct system_call *call) {
  return argument_is_credible(tid, call->number, call->arguments[0]);
}

void call_set_result(struct user_regs_struct *registers, int64_t result) {
  registers->regs[0] = (uint64_t)result;
}

void call_make(struct user_regs_struct *registers, const struct system_call *call) {
  for (size_t i = 0; i < ARRAY_SIZE(call->arguments); i++)
    registers->regs[i] = call->arguments[i];
  registers->regs[CALL_REGISTER] = (uint64_t)call->number;
  registers->pc -= sizeof(uint32_t);
}

bool call_repeat(uint32_t tid, struct user_regs_struct *registers, const struct system_call *call) {
  own_mask_restore(tid);
  call_make(registers, call);
  return true;
}

void call_fail_after_all(struct user_regs_struct *registers) {
  call_set_result(registers, -EINTR);
  registers->pc += sizeof(uint32_t);
}

// The register with the number outlasts the call.
bool call_can_have_deadline(void) {
  return false;
}

uint64_t call_deadline(const struct user_regs_struct *registers UNUSED) {
  return 0;
}

void call_set_deadline(struct user_regs_struct *registers UNUSED, uint64_t deadline_ns UNUSED) {}
