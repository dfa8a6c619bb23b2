// The CPU time that a capture's samples stand for, beside the kernel's own account of its target.
// That account owes nothing to the source, so it shows whatever the source missed.
#pragma once

#include "process/target.h"

struct cpu_account {
  uint64_t cpu_ns;
  uint64_t kernel_ns; // the part of it that was spent in the kernel
};

// Both are of the same stretches of time.
struct coverage_figures {
  struct cpu_account account;
  uint64_t sampled_ns;
};

struct coverage;

// Borrows the target, whose search must be over. NULL when out of memory.
struct coverage *coverage_new(const struct target *target);
void coverage_free(struct coverage *coverage);

// Does a step of reading the account. False once it has been read.
bool coverage_read_next(struct coverage *coverage);
// What the time between the last two readings adds, given the samples' sum up to the last. That is
// nothing if a process that no other accounts for has ended meanwhile.
struct coverage_figures coverage_take(struct coverage *coverage, uint64_t sampled_ns,
                                      uint64_t orphans_ns);
