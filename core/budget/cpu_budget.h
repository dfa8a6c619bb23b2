// A share of one core, and what it takes to keep to it. Spending more runs up a debt. A small debt
// lowers a limit on the sample rate, which rises again once there is room. A large one also makes
// the captures rest, which is what holds when their cost does not depend on their rate.
#pragma once

#include "base/macros.h"

struct cpu_budget {
  uint32_t ppm;      // millionths of a core
  uint32_t hz_limit; // 0 for none
  double debt_ns;    // as the time that the budget needs to pay it off
  double used;       // the share of the budget that has been spent of late
  uint64_t charged_ns;
  // Since the limit was last looked at.
  uint64_t window_start_ns, window_cost_ns;
  uint64_t window_samples; // that were kept, which the payer adds
  uint32_t window_hz;      // the highest rate that anyone wanted
};

// `wanted_hz` is the payer's rate, were there no limit; 0 for one that can only rest.
void cpu_budget_charge(struct cpu_budget *budget, uint64_t cost_ns, uint32_t wanted_hz,
                       uint64_t now_ns);
// The time before which nothing should be spent; it may be past.
uint64_t cpu_budget_rest_until_ns(const struct cpu_budget *budget);

// The whole agent's budget. 0 is none.
void agent_cpu_budget_set(uint32_t ppm);
uint32_t agent_cpu_budget_ppm(void);
// The lower of it and `own_ppm`, of which either may be 0 for none.
uint32_t cpu_budget_tightest_ppm(uint32_t own_ppm);
// Charges it with all that the agent has spent since the last call. NULL if there is none.
const struct cpu_budget *agent_cpu_budget_settle(uint32_t wanted_hz);
// Samples that a capture has kept.
void agent_cpu_budget_count(uint64_t samples);
// Time that a helper process spent.
void agent_cpu_budget_add(uint64_t cost_ns);
