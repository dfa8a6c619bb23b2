// Runs a program one instruction at a time and unwinds it at each. The truth to compare with comes
// from watching calls and returns, and owes nothing to the unwinder.
#pragma once

#include "unwind/unwind.h"
#include <sys/types.h>

struct stepping {
  const char *const *argv;
  const char *debug_path; // the program's separate debug file, or NULL
  bool from_start;        // step through the whole process, not just between its two breakpoints
  bool only_sp_and_pc;
};

struct tally {
  size_t steps, tasks;
  size_t right;         // whole, and the true stack
  size_t marked;        // not whole, and true as far as it goes
  size_t wrong;         // holds a false frame, or claims to be whole and is not
  size_t whole, slices; // walks that ended with UNWIND_WHOLE, and with UNWIND_AGAIN
  int exit_status;
  char first_marked[256], first_wrong[256];
};

// False under an emulator that has no ptrace.
bool stepper_can_run(void);

struct tally stepper_run(const struct stepping *stepping);

// One file per architecture implements the rest.

// Where a function that has just been entered will return. `top` is the word at the stack pointer.
uint64_t stepper_return_address(const struct unwind_registers *registers, uint64_t top);

// Whether the instruction that led from `before` to `after` was a call.
bool stepper_saw_call(const struct unwind_registers *before, const struct unwind_registers *after,
                      uint64_t top);

// If the task has stopped at one of the fixture's breakpoints, makes it ready to go on.
bool stepper_pass_breakpoint(pid_t id);

// Does the next instruction for the task, if it is one that would never succeed in a single step.
void stepper_assist(pid_t id);
