// The helper's side of a call, and the packets that carry one.
#pragma once

#include "helper/call.h"

#define WORKER_NAME "sonde-helper"

enum worker_packet {
  // To the helper:
  WORKER_CALL = 1, // the procedure's offset, then the request
  // Follows a call with descriptors, once the agent has closed its own, so that the last close is
  // the helper's.
  WORKER_RELEASED,
  // To the agent:
  WORKER_PART,   // bytes of a long answer
  WORKER_ANSWER, // the rest of them, then struct worker_outcome
};

struct worker_outcome {
  int64_t result;
  uint64_t cpu_ns; // since the last answer
};

// Where a procedure lies in the program, wherever that is loaded.
uint64_t worker_procedure_offset(helper_procedure *procedure);
