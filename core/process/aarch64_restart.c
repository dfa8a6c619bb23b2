#include "process/aarch64_restart.h"

#include "base/file.h"
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define CALL_INSTRUCTION 0xd4000001U // svc #0
#define BIT_OF(signal) (UINT64_C(1) << ((signal)-1))

enum {
  CALL_REGISTER = 8,
  NO_CALL = -1,
  SMALLEST_PAGE_BYTES = 4 * KIB,
  SIGNAL_FRAME_BYTES = 16 * KIB, // with the longest vectors
  LIBC_CANCEL_SIGNAL = 32,
  LIBC_SET_ID_SIGNAL = 33,
};

long restart_failed_call(const struct user_regs_struct *registers) {
  return (long)registers->regs[0] == -EINTR ? (long)registers->regs[CALL_REGISTER] : NO_CALL;
}

static bool memory_read(uint32_t tid, uint64_t address, void *out, size_t size) {
  return process_vm_readv((pid_t)tid, &(struct iovec){out, size}, 1,
                          &(struct iovec){(void *)address, size}, 1, 0) == (ssize_t)size;
}

// A return from a handler looks like one from the call that it broke into, but leaves these very
// registers behind in its frame.
static bool has_left_handler(uint32_t tid, const struct user_regs_struct *registers) {
  uint8_t below[SIGNAL_FRAME_BYTES + SMALLEST_PAGE_BYTES];
  uint64_t start = (registers->sp - SIGNAL_FRAME_BYTES) & -(uint64_t)SMALLEST_PAGE_BYTES;
  for (; start < registers->sp; start += SMALLEST_PAGE_BYTES)
    if (memory_read(tid, start, below, registers->sp - start))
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

struct signal_sets {
  uint64_t pending, handled; // the second leaves out those that are blocked
};

static uint64_t status_set(const char *status, const char *heading) {
  const char *at = strstr(status, heading);
  return at ? strtoull(at + strlen(heading), NULL, 16) : 0;
}

static struct signal_sets signal_sets_read(uint32_t tid) {
  char status[16 * KIB];
  if (file_read_text(status, sizeof status, "/proc/%u/status", tid) < 0)
    return (struct signal_sets){.handled = UINT64_MAX};
  return (struct signal_sets){status_set(status, "\nSigPnd:") | status_set(status, "\nShdPnd:"),
                              status_set(status, "\nSigCgt:") & ~status_set(status, "\nSigBlk:")};
}

static bool descriptor_is(uint32_t tid, uint64_t fd, const char *kind) {
  char path[64], link[64] = "";
  snprintf(path, sizeof path, "/proc/%u/fd/%u", tid, (uint32_t)fd);
  return readlink(path, link, sizeof link - 1) > 0 && strcmp(link, kind) == 0;
}

// A handler on a stack of its own leaves no frame that we can find, and then the kernel's copy of
// the argument is whatever that handler left in x0.
static bool argument_is_credible(uint32_t tid, long call, uint64_t argument) {
  static const uint64_t never_in_a_wait = BIT_OF(SIGSEGV) | BIT_OF(SIGBUS) | BIT_OF(SIGILL) |
                                          BIT_OF(SIGFPE) | BIT_OF(SIGABRT) |
                                          BIT_OF(LIBC_CANCEL_SIGNAL) | BIT_OF(LIBC_SET_ID_SIGNAL);
  if (call == SYS_epoll_pwait || call == SYS_epoll_pwait2)
    return descriptor_is(tid, argument, "anon_inode:[eventpoll]");
  if (call == SYS_io_uring_enter)
    return descriptor_is(tid, argument, "anon_inode:[io_uring]");
  return !(signal_sets_read(tid).handled & ~never_in_a_wait);
}

// A call such as epoll_pwait still has its own mask in force. A signal that only this mask lets
// through has to wait for the repeated call, which it then interrupts.
static void own_mask_restore(uint32_t tid) {
  uint64_t mask;
  if (ptrace(PTRACE_GETSIGMASK, (pid_t)tid, sizeof mask, &mask) == 0)
    ptrace(PTRACE_SETSIGMASK, (pid_t)tid, sizeof mask, &mask);
}

bool restart_rewind(uint32_t tid, struct user_regs_struct *registers) {
  long call = restart_failed_call(registers);
  uint32_t instruction;
  uint64_t argument;
  if (!memory_read(tid, registers->pc - sizeof instruction, &instruction, sizeof instruction) ||
      instruction != CALL_INSTRUCTION || has_left_handler(tid, registers) ||
      !first_argument_read(tid, &argument) || !argument_is_credible(tid, call, argument))
    return false;
  own_mask_restore(tid);
  registers->regs[0] = argument;
  registers->pc -= sizeof instruction;
  return true;
}

bool restart_yield_to_handler(uint32_t tid, int signal, struct user_regs_struct *registers) {
  struct signal_sets sets = signal_sets_read(tid);
  if (!(sets.handled & (sets.pending | (signal ? BIT_OF(signal) : 0))))
    return false;
  registers->regs[0] = -(uint64_t)EINTR;
  registers->pc += sizeof(uint32_t);
  return true;
}
