// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Go's stacks, which lie in its heap. A thread runs a goroutine, or the runtime and C code on a
// system stack on that goroutine's behalf.
#pragma once

#include "stack.h"

enum {
  // The offset of `curg` in a `runtime.m` is among these, from Go 1.17 on.
  GO_CURRENT_FIRST = 176,
  GO_CURRENT_WORDS = 5,
  // For a goroutine whose stack pointer is not known.
  GO_GUESSED_BYTES = 16 * 1024,
  GO_FIRST_TRIES = 8,
  GO_RETRY_SAMPLES = 64,
};

// The start of a `runtime.g`.
struct goroutine {
  uint64_t low, high, guards[2], panic, defer, machine, saved_sp;
};

INLINE bool goroutine_read(struct goroutine *goroutine, uint64_t address) {
  // A read that faults is slow, so what is plainly no pointer is not tried.
  return address >= 0x10000 && !(address % 8) &&
         bpf_probe_read_user(goroutine, sizeof *goroutine, (const void *)address) == 0 &&
         goroutine->low < goroutine->high && goroutine->machine >= 0x10000;
}

// The `runtime.m` of the goroutine at `address`, or 0 if that is none. Its first word points to its
// system goroutine, which points back.
GLOBAL long go_machine(uint64_t address) {
  struct goroutine goroutine = {0};
  if (!goroutine_read(&goroutine, address))
    return 0;
  uint64_t machine = goroutine.machine;
  return goroutine_read(&goroutine, user_word(machine)) && goroutine.machine == machine ? machine
                                                                                        : 0;
}

// The goroutine that it runs, or 0.
INLINE uint64_t go_current(struct workspace *work, uint64_t machine) {
  uint64_t *words = work->page.words;
  bpf_probe_read_user(words, GO_CURRENT_WORDS * sizeof *words,
                      (const void *)(machine + GO_CURRENT_FIRST));
#pragma unroll
  for (int i = 0; i < GO_CURRENT_WORDS; i++)
    if (words[i] >= 0x10000 &&
        user_word(words[i] + __builtin_offsetof(struct goroutine, machine)) == machine)
      return words[i];
  return 0;
}

// Returns false if the thread is not running Go.
GLOBAL long go_stacks_copy(struct workspace *work, uint64_t sp) {
  if (!work)
    return false;
  uint64_t running = user_word(work->thread_top + GOROUTINE_IN_TLS), machine = go_machine(running);
  if (!machine)
    machine = go_machine(running = work->sample.registers[REGISTER_GOROUTINE]);
  if (!machine)
    return false;

  struct goroutine goroutine = {0};
  uint64_t current = go_current(work, machine);
  if (goroutine_read(&goroutine, current) && sp >= goroutine.low && sp < goroutine.high) {
    area_copy(work, sp, goroutine.high);
    return true;
  }
  // A call into the vDSO changes stacks, but not goroutines, and saves nothing here.
  uint64_t high = goroutine.high, start = goroutine.saved_sp;
  if (running == current || start < goroutine.low || start >= high)
    start = high - MIN(high - goroutine.low, GO_GUESSED_BYTES);

  // The runtime only guesses the bounds of a system stack that it did not allocate.
  uint64_t top = stack_top(work, sp);
  if (!(work->is_home && top - sp <= NEAR_BYTES) &&
      goroutine_read(&goroutine, user_word(machine)) && sp >= goroutine.low &&
      sp < goroutine.high && goroutine.high - goroutine.low <= NEAR_BYTES)
    top = goroutine.high;
  area_copy(work, sp, top);
  if (current)
    area_copy(work, start, high);
  return true;
}

// Looking for Go in other programs follows stray pointers, so it is done less and less.
INLINE bool may_be_go(struct followed_process *process) {
  uint32_t samples = process->samples++;
  return process->is_go || samples < GO_FIRST_TRIES || !(samples % GO_RETRY_SAMPLES);
}
