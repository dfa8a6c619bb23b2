// How a capture keeps to its CPU budget and the agent's, with its totals still right.
//
// A source may sample at any period, and says what each raw sample stands for. The throttle turns
// those into samples of the capture's own period. At a slowdown of N, one is kept for every N
// periods and stands for N. What a source drops while the capture rests is made up for by the next
// samples of the same CPU.
#pragma once

#include "budget/cpu_budget.h"
#include "proto/profile.pb.h"

// Amounts are nanoseconds where weights are, and otherwise THROTTLE_PARTS for each sample.
enum {
  THROTTLE_PARTS = 1024
};

struct throttle_cpu {
  uint64_t owed;                      // for samples that were dropped
  uint64_t last_amount, usual_amount; // of one sample
};

struct throttle {
  struct cpu_budget own;
  bool has_budget, weight_is_time;
  uint32_t hz, slowdown, most_slowdown;
  uint64_t unit;     // the amount of one sample at the full rate
  double drift;      // of a source's period from the capture's
  int64_t credit;    // the amount that was taken, and that no kept sample stands for yet
  int64_t threshold; // at which the next sample is kept
  struct throttle_cpu *cpus;
  size_t cpu_capacity;
  uint64_t kept; // in this turn
  uint64_t rest_until_ns, settled_ns, settled_cpu_ns, pending_cost_ns;
  uint32_t pause_ms; // for a source to leave between wake-ups for new mappings
  uint64_t pause_chosen_ns;
  uint64_t random;
};

// `own_ppm` may be 0. A capture that cannot keep fewer samples can still rest.
void throttle_init(struct throttle *throttle, uint32_t own_ppm,
                   const sonde_ProfileStarted *description, bool can_thin);
// Accepts a zeroed one.
void throttle_free(struct throttle *throttle);

struct throttle_turn {
  uint64_t held_ns; // for how long since the last the capture was held back
  uint64_t cost_ns; // as charged to its own budget
};

// Around each turn of the capture.
void throttle_begin_turn(struct throttle *throttle);
struct throttle_turn throttle_end_turn(struct throttle *throttle, uint64_t now_ns);
// For how long it has been held back since its last turn.
uint64_t throttle_held_ns(const struct throttle *throttle, uint64_t now_ns);

static inline uint32_t throttle_hz(const struct throttle *throttle) {
  return MAX(throttle->hz / MAX(throttle->slowdown, 1U), 1U);
}

// The period for a clock now: the capture's, doubled as far as the slowdown and `longest_ns` allow.
// It is a few percent short, by an amount that each capture draws, so that no program stays in
// step.
uint64_t throttle_period_ns(const struct throttle *throttle, uint64_t longest_ns);

// How many samples at the full rate this one should stand for; 0 to leave it out.
uint32_t throttle_choose(struct throttle *throttle, uint32_t cpu, uint64_t weight);
// For raw samples that a source had no room for. Returns how many samples to count as lost, which
// is none if a rest or a short period was the cause: those are made up for.
uint64_t throttle_make_up(struct throttle *throttle, uint32_t cpu, uint64_t count, uint64_t now_ns);

// From 0 up to 1.
double throttle_random(struct throttle *throttle);
