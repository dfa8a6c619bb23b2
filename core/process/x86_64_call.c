#include "process/system_call.h"

#include "base/clock.h"
#include "process/tracee.h"
#include <errno.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

enum {
  NATIVE_CODE_SEGMENT = 0x33,
};

// The upper half of the number has 1 plus the deadline in milliseconds, modulo this. It stays
// positive.
#define DEADLINE_MODULUS_MS ((INT64_C(1) << 31) - 1)

static const uint8_t call_instruction[] = {0x0f, 0x05};

int registers_read(uint32_t tid, struct user_regs_struct *registers) {
  return ptrace(PTRACE_GETREGS, (pid_t)tid, NULL, registers) < 0 ? -errno : 0;
}

int registers_write(uint32_t tid, const struct user_regs_struct *registers) {
  return ptrace(PTRACE_SETREGS, (pid_t)tid, NULL, registers) < 0 ? -errno : 0;
}

bool registers_are_native(const struct user_regs_struct *registers) {
  return registers->cs == NATIVE_CODE_SEGMENT;
}

uint64_t registers_pc(const struct user_regs_struct *registers) {
  return registers->rip;
}

uint64_t registers_sp(const struct user_regs_struct *registers) {
  return registers->rsp;
}

// The numbers that i386 has for read, write, socketcall, ipc, readv, writev, rt_sigtimedwait,
// io_getevents, epoll_wait, epoll_pwait, connect, accept4, the sends and receives, and the forms of
// those with 64-bit times.
static bool is_32_bit_wait(uint64_t number) {
  static const uint16_t numbers[] = {3,   4,   102, 117, 145, 146, 177, 247, 256, 319, 337, 345,
                                     362, 364, 369, 370, 371, 372, 417, 420, 421, 426, 441};
  for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
    if (numbers[i] == number)
      return true;
  return false;
}

bool call_peek(const struct user_regs_struct *registers, struct system_call *call) {
  const struct user_regs_struct *r = registers;
  if (!registers_are_native(r)) {
    // It passes for a wait with no timeout, which is simply repeated.
    *call = (struct system_call){SYS_semop, .result = (int32_t)r->rax};
    return is_32_bit_wait(r->orig_rax);
  }
  *call = (struct system_call){
      (int32_t)r->orig_rax, {r->rdi, r->rsi, r->rdx, r->r10, r->r8, r->r9}, (int64_t)r->rax};
  return call->number >= 0;
}

// Once the kernel has set a call up to run again, its number passes for its result.
bool call_confirm(uint32_t tid, const struct user_regs_struct *registers,
                  struct system_call *call) {
  uint8_t code[sizeof call_instruction];
  return call->result < 0 || (tracee_read(tid, registers->rip - sizeof code, code, sizeof code) &&
                              memcmp(code, call_instruction, sizeof code) == 0);
}

bool call_can_be_confirmed(uint32_t tid UNUSED, const struct system_call *call UNUSED) {
  return true;
}

void call_set_result(struct user_regs_struct *registers, int64_t result) {
  registers->rax = (uint64_t)result;
}

void call_make(struct user_regs_struct *registers, const struct system_call *call) {
  struct user_regs_struct *r = registers;
  typeof(r->rax) *const places[] = {&r->rdi, &r->rsi, &r->rdx, &r->r10, &r->r8, &r->r9};
  for (size_t i = 0; i < ARRAY_SIZE(places); i++)
    *places[i] = call->arguments[i];
  r->rax = (uint64_t)call->number;
  r->orig_rax = UINT64_MAX;
  r->rip -= sizeof call_instruction;
}

bool call_repeat(uint32_t tid UNUSED, struct user_regs_struct *registers,
                 const struct system_call *call UNUSED) {
  call_set_result(registers, -CALL_RESTART_UNLESS_HANDLED);
  return false;
}

void call_fail_after_all(struct user_regs_struct *registers UNUSED) {}

// Before Linux 5.14, the whole number counts.
bool call_can_have_deadline(void) {
  static int answer = -1;
  if (answer < 0)
    answer = syscall(INT64_C(1) << 32 | SYS_getpid) > 0;
  return answer;
}

uint64_t call_deadline(const struct user_regs_struct *registers) {
  int64_t mark = (int64_t)registers->orig_rax >> 32;
  if (mark <= 0)
    return 0;
  int64_t now_ms = (int64_t)(clock_now_ns() / NS_PER_MS);
  int64_t ahead_ms =
      (mark - 1 - now_ms % DEADLINE_MODULUS_MS + DEADLINE_MODULUS_MS) % DEADLINE_MODULUS_MS;
  if (ahead_ms > DEADLINE_MODULUS_MS / 2)
    ahead_ms -= DEADLINE_MODULUS_MS;
  return (uint64_t)MAX(now_ms + ahead_ms, 1) * NS_PER_MS;
}

void call_set_deadline(struct user_regs_struct *registers, uint64_t deadline_ns) {
  uint64_t mark = (deadline_ns / NS_PER_MS + 1) % DEADLINE_MODULUS_MS + 1;
  registers->orig_rax = mark << 32 | (uint32_t)registers->orig_rax;
}
