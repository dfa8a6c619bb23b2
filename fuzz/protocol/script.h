// The shape of an input, for the mutator: a byte of setup (agent.h), and then steps. Each of four
// clients has its own rights, and a Unix socket, TCP with a token, or pipes.
//
// - A client sends requests, cancels, credit, data, answers, any frame or a changed byte; sends or
//   reads a few bytes; connects, half closes or leaves.
// - A process is sampled, hits a breakpoint, sleeps, writes, forks, execs, stalls or exits.
// - The kernel fails the Nth allocation or call, shortens transfers, reorders completions, lets an
//   operation beat its cancel, or fills trace buffers.
// - The agent is shut down, or is offered a flawed backend.
// - The clock moves, or runs so fast that every job uses up its slice.
//
// The corpus files named without-RIGHT try the methods with that one right missing.
#pragma once

#include "base/cursor.h"

enum {
  SCRIPT_STEPS = 256,
  SCRIPT_STEP_KINDS = 32,
  SCRIPT_FAIL_ALLOCATION = 17,
  SCRIPT_FAIL_CALL = 18,
  // With this bit in a step's first byte, the agent gets no turn before the next step.
  SCRIPT_HURRY = 0x80,
};

// Moves past one step without taking it. Only between inputs, and after the first.
void script_skip_step(struct cursor *script);
