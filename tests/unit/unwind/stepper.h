// Runs a program one instruction at a time and unwinds it at each. The truth to compare with comes
// from watching calls and returns, and owes nothing to the unwinder.
#pragma once

#include "unwind/unwind.h"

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

struct tally stepper_run(const struct stepping *stepping);
