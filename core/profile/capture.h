// The capture engine: one profile in any mode, from its request to its totals. It finds the target,
// opens a source, reads it within the budgets, drains it at the end and closes it.
#pragma once

#include "profile/profile_sink.h"
#include "profile/source.h"

// Limit: profiles at once. Past it: refused.
#define LIMIT_CAPTURES 64U

struct capture_plan {
  const sonde_ProfileRequest *request; // copied
  // Tried in order, until one opens. Ends with NULL, unless it is full.
  const struct source_type *sources[3];
  const void *options; // for the first source's `init`
};

// Completes the call, and frees itself when it has.
void capture_start(const struct sonde_host *host, struct sonde_call *call,
                   const struct capture_plan *plan);

// These do what the members of struct profile_source describe.
int capture_start_background(const struct capture_plan *plan, uint64_t buffer_bytes,
                             struct profile_sink *sink, struct capture **started,
                             struct error *error);
void capture_cancel(struct capture *capture);
void capture_hurry(struct capture *capture);
void capture_charge(struct capture *capture, uint64_t cost_ns);
uint32_t capture_current_hz(const struct capture *capture);
