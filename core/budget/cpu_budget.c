#include "budget/cpu_budget.h"

#include "base/clock.h"
#include "base/quantity.h"

// Debts, and then lengths of time.
#define LOWERING_DEBT_NS 0.4e9
#define RESTING_DEBT_NS 1.2e9
#define LARGEST_DEBT_NS 10e9 // one long request must not silence the captures for minutes
#define LONGEST_REST_NS 2e9
#define LOWERING_WINDOW_NS 0.2e9
#define RAISING_WINDOW_NS 1e9

// Shares of the budget.
#define AIM 0.75
#define TOO_MUCH 0.9
#define TOO_LITTLE 0.6
#define LARGEST_RAISE 4.0
// Where the cost lies elsewhere, as in a storm of new processes, a lower rate would save nothing
// and ruin the profile. So samples always get this share, at a generous price.
#define LEAST_FOR_SAMPLES 0.2
#define SAMPLE_COST_NS 20e3

static struct cpu_budget agent;
static uint64_t agent_settled_cpu_ns, agent_helper_cpu_ns;

static void choose_limit(struct cpu_budget *budget, uint64_t now_ns) {
  double window_ns = (double)(now_ns - budget->window_start_ns);
  if (window_ns < LOWERING_WINDOW_NS)
    return;
  double used = (double)budget->window_cost_ns * PPM_PER_WHOLE / budget->ppm / window_ns;
  double hz = budget->hz_limit ? MIN(budget->hz_limit, budget->window_hz) : budget->window_hz;
  double for_samples =
      (double)budget->window_samples * SAMPLE_COST_NS * PPM_PER_WHOLE / budget->ppm / window_ns;
  double change = MAX(AIM / MAX(used, AIM / LARGEST_RAISE),
                      LEAST_FOR_SAMPLES / MAX(for_samples, LEAST_FOR_SAMPLES / LARGEST_RAISE));
  budget->used = used;
  if (budget->window_hz && used > TOO_MUCH && budget->debt_ns > LOWERING_DEBT_NS && change < 1) {
    budget->hz_limit = (uint32_t)MAX(hz * change, 1.0);
  } else if (window_ns < RAISING_WINDOW_NS) {
    return;
  } else if (budget->hz_limit && (for_samples < LEAST_FOR_SAMPLES / 2 ||
                                  (used < TOO_LITTLE && budget->debt_ns < LOWERING_DEBT_NS))) {
    hz = MAX(hz * change, hz + 1);
    budget->hz_limit = hz < budget->window_hz ? (uint32_t)hz : 0;
  }
  budget->window_start_ns = now_ns;
  budget->window_cost_ns = budget->window_samples = budget->window_hz = 0;
}

void cpu_budget_charge(struct cpu_budget *budget, uint64_t cost_ns, uint32_t wanted_hz,
                       uint64_t now_ns) {
  if (!budget->charged_ns)
    budget->charged_ns = budget->window_start_ns = now_ns;
  double unpaid_ns = MAX(budget->debt_ns - (double)(now_ns - budget->charged_ns), 0.0);
  budget->debt_ns = MIN(unpaid_ns + (double)cost_ns * PPM_PER_WHOLE / budget->ppm, LARGEST_DEBT_NS);
  budget->charged_ns = now_ns;
  budget->window_cost_ns += cost_ns;
  budget->window_hz = MAX(budget->window_hz, wanted_hz);
  choose_limit(budget, now_ns);
}

uint64_t cpu_budget_rest_until_ns(const struct cpu_budget *budget) {
  double excess_ns = budget->debt_ns - RESTING_DEBT_NS;
  return excess_ns > 0 ? budget->charged_ns + (uint64_t)MIN(excess_ns, LONGEST_REST_NS) : 0;
}

void agent_cpu_budget_set(uint32_t ppm) {
  agent = (struct cpu_budget){.ppm = ppm};
}

uint32_t agent_cpu_budget_ppm(void) {
  return agent.ppm;
}

uint32_t cpu_budget_tightest_ppm(uint32_t own_ppm) {
  return own_ppm && agent.ppm ? MIN(own_ppm, agent.ppm) : MAX(own_ppm, agent.ppm);
}

const struct cpu_budget *agent_cpu_budget_settle(uint32_t wanted_hz) {
  if (!agent.ppm)
    return NULL;
  uint64_t now_ns = clock_now_ns(), cpu_ns = clock_cpu_ns() + agent_helper_cpu_ns;
  // With no capture there is no one to settle, and what was spent then is long since paid for.
  if (!agent.charged_ns || (double)(now_ns - agent.charged_ns) > LARGEST_DEBT_NS) {
    agent_cpu_budget_set(agent.ppm);
    agent_settled_cpu_ns = cpu_ns;
  }
  cpu_budget_charge(&agent, cpu_ns - agent_settled_cpu_ns, wanted_hz, now_ns);
  agent_settled_cpu_ns = cpu_ns;
  return &agent;
}

void agent_cpu_budget_count(uint64_t samples) {
  agent.window_samples += samples;
}

void agent_cpu_budget_add(uint64_t cost_ns) {
  agent_helper_cpu_ns += cost_ns;
}
