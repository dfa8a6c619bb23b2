// A CPU budget against a simulated capture, with simulated time.
#include "base/clock.h"
#include "budget/cpu_budget.h"
#include <criterion/criterion.h>

struct simulation {
  struct cpu_budget budget;
  uint64_t now_ns, turns;
};

enum {
  HZ = 10000,
  TURN_MS = 5,
};

// Returns the share of the budget that was spent.
static double simulate(struct simulation *simulation, unsigned seconds, uint64_t sample_ns,
                       uint64_t turn_ns) {
  struct cpu_budget *budget = &simulation->budget;
  uint64_t start_ns = simulation->now_ns, spent_ns = 0;
  while (simulation->now_ns < start_ns + seconds * NS_PER_S) {
    uint64_t hz = budget->hz_limit ? budget->hz_limit : HZ;
    uint64_t cost_ns = turn_ns + hz * sample_ns * TURN_MS / 1000;
    budget->window_samples += (hz * TURN_MS + simulation->turns++ % 200 * 5) / 1000;
    cpu_budget_charge(budget, cost_ns, HZ, simulation->now_ns);
    spent_ns += cost_ns;
    simulation->now_ns =
        MAX(simulation->now_ns + TURN_MS * NS_PER_MS, cpu_budget_rest_until_ns(budget));
  }
  return (double)spent_ns * 1e6 / budget->ppm / (double)(simulation->now_ns - start_ns);
}

Test(cpu_budget, a_demand_within_the_budget_is_left_alone) {
  struct simulation simulation = {{.ppm = 100000}, NS_PER_S};
  cr_assert_float_eq(simulate(&simulation, 10, 8000, 0), 0.8, 0.01);
  cr_assert_eq(simulation.budget.hz_limit, 0);
}

Test(cpu_budget, a_demand_far_above_it_gets_a_lower_rate_until_it_ends) {
  struct simulation simulation = {{.ppm = 1000}, NS_PER_S};
  cr_assert_leq(simulate(&simulation, 10, 5000, 0), 1.15);
  double settled = simulate(&simulation, 10, 5000, 0);
  cr_assert(settled > 0.55 && settled <= 1, "%g", settled);
  cr_assert_eq(cpu_budget_rest_until_ns(&simulation.budget), 0);
  simulate(&simulation, 6, 0, 0);
  cr_assert_eq(simulation.budget.hz_limit, 0);
}

Test(cpu_budget, a_cost_that_no_rate_lowers_is_met_by_resting) {
  struct simulation simulation = {{.ppm = 1000}, NS_PER_S};
  cr_assert_leq(simulate(&simulation, 10, 0, 200000), 1.15);
  cr_assert_float_eq(simulate(&simulation, 10, 0, 200000), 1, 0.03);
}

Test(cpu_budget, such_a_cost_leaves_the_samples_a_fifth_of_the_budget) {
  struct simulation simulation = {{.ppm = 10000}, NS_PER_S};
  cr_assert_leq(simulate(&simulation, 20, 5000, 48000), 1.1);
  cr_assert(simulation.budget.hz_limit >= 50 && simulation.budget.hz_limit <= 400, "%u Hz",
            simulation.budget.hz_limit);
}
