// The system call of a thread that ptrace has stopped, as its registers show it. One file for each
// architecture implements this.
#pragma once

#include "base/macros.h"
#include <sys/user.h>

struct system_call {
  long number;
  uint64_t arguments[6];
  int64_t result;
};

enum {
  // The kernel's own results, for a call that it will run again.
  CALL_RESTART_FIRST = 512,
  CALL_RESTART_UNLESS_HANDLED = 514,
  CALL_RESTART_LAST = 516,
  CALL_LONGEST_DEADLINE_S = 10 * 24 * 3600, // from now
#ifdef __x86_64__
  CALL_KEEPS_FIRST_ARGUMENT = true,
#else
  CALL_KEEPS_FIRST_ARGUMENT = false,
#endif
};

// These two return 0 or a negative errno.
int registers_read(uint32_t tid, struct user_regs_struct *registers);
int registers_write(uint32_t tid, const struct user_regs_struct *registers);
// False for a 32-bit thread, of which little else can be told.
bool registers_are_native(const struct user_regs_struct *registers);
uint64_t registers_pc(const struct user_regs_struct *registers);
uint64_t registers_sp(const struct user_regs_struct *registers);

// The call that the thread seems to be returning from. False if it is in none. Makes no system
// call.
bool call_peek(const struct user_regs_struct *registers, struct system_call *call);
// Whether it really is. Only after this is the first argument known.
bool call_confirm(uint32_t tid, const struct user_regs_struct *registers, struct system_call *call);
// Ahead of a stop: whether call_confirm will know this call, which the thread is blocked in.
bool call_can_be_confirmed(uint32_t tid, const struct system_call *call);

// The rest change only `registers`, for the caller to write.
void call_set_result(struct user_regs_struct *registers, int64_t result);
// In place of returning, the thread makes this call, with the same instruction.
void call_make(struct user_regs_struct *registers, const struct system_call *call);
// It repeats a call that has failed with EINTR. Returns false if the kernel will see to it that the
// call fails after all when a signal handler runs first, and true if that is left to the caller.
bool call_repeat(uint32_t tid, struct user_regs_struct *registers, const struct system_call *call);
// In the second case: takes the repetition back.
void call_fail_after_all(struct user_regs_struct *registers);

// A time on CLOCK_MONOTONIC, kept in bits of the call's number that the kernel ignores and the
// result overwrites. So it lasts exactly as long as this one call, over any repetitions, and the
// next tracer finds it too. 0 for none.
bool call_can_have_deadline(void);
uint64_t call_deadline(const struct user_regs_struct *registers);
void call_set_deadline(struct user_regs_struct *registers, uint64_t deadline_ns);
