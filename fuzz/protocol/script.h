// The shape of an input, for the mutator.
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
