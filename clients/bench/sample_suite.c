// What one sample costs in a real program and in the agent together, beyond the interrupt that any
// sampler needs. With --against, another build of the agent is measured in the same rounds.
#include "bench/trial.h"

#include <math.h>
#include <stdio.h>

enum {
  RUN_LENGTH = 10, // in multiples of --duration
  AGENTS = 2,
};

#define TARGET_SHARE_OF_OTHER 0.5

// At the higher rate the same noise hides a tenth as much, but caches are warmer.
static const uint32_t rates_hz[] = {999, 9999};

static const struct bench_measure taken = {"taken_us", "from the target", BENCH_MICROSECONDS, 0.5},
                                  agent = {"agent_us", "in the agent", BENCH_MICROSECONDS},
                                  together = {"together_us", "together", BENCH_MICROSECONDS, 0.5},
                                  share_of_other = {"to_other_ratio", "of the other's",
                                                    BENCH_RATIO};

struct costs {
  struct bench_table *table;
  size_t agent_count, finished_runs;
  struct bench_interval all[ARRAY_SIZE(rates_hz)][AGENTS]; // of this round
};

static const char *row_name(size_t rate, bool is_other, char row[static 64]) {
  snprintf(row, 64, "%s at %u Hz", is_other ? "the other" : "sonde", rates_hz[rate]);
  return row;
}

static void record_shares(const struct costs *costs) {
  for (size_t rate = 0; rate < ARRAY_SIZE(rates_hz); rate++) {
    char row[64];
    const struct bench_interval *both = costs->all[rate];
    row_name(rate, false, row);
    if (bench_interval_is_resolved(both[0], together.resolution) &&
        bench_interval_is_resolved(both[1], 0))
      bench_record_at_most(costs->table, row, &share_of_other, both[0].estimate / both[1].estimate,
                           TARGET_SHARE_OF_OTHER);
    else
      bench_note(costs->table, "The ratio of %s was not resolved in a round, which is left out.",
                 row);
  }
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  struct costs *costs = context;
  size_t rate = index / costs->agent_count;
  bool is_other = index % costs->agent_count;
  struct trial_settings settings = {bench_server_usual(),
                                    TRIAL_SONDE,
                                    rates_hz[rate],
                                    RUN_LENGTH * bench->seconds,
                                    .agent = is_other ? bench->other_agent : NULL,
                                    .is_beside_kernel = true};
  AUTO_TRIAL struct trial trial = {0};
  int result = trial_run(bench, &settings, &trial, error);
  if (result < 0)
    return result;
  char row[64];
  row_name(rate, is_other, row);
  // From a share of the time with samples, to the time of one.
  for (size_t i = 0; i < trial.count; i++)
    trial.differences[i] *= 1e6 / 100 / settings.hz;
  bench_record_differences(costs->table, row, &taken, trial.differences, trial.count);
  bench_record(costs->table, row, &agent, trial.agent_us);
  for (size_t i = 0; isfinite(trial.agent_us) && i < trial.count; i++)
    trial.differences[i] += trial.agent_us;
  bench_record_differences(costs->table, row, &together, trial.differences, trial.count);
  costs->all[rate][is_other] = bench_interval_of(trial.differences, trial.count);
  if (costs->agent_count == AGENTS && ++costs->finished_runs % (AGENTS * ARRAY_SIZE(rates_hz)) == 0)
    record_shares(costs);
  return 0;
}

static int run(struct bench *bench, struct error *error) {
  struct costs costs = {bench_table(bench, "sample_cost",
                                    "One sample of %s, beyond a bare interrupt",
                                    bench_server_usual()->name),
                        bench->other_agent ? AGENTS : 1};
  if (bench->other_agent)
    bench_note(costs.table, "The other is %s.", bench->other_agent);
  return bench_rounds(bench, costs.agent_count * ARRAY_SIZE(rates_hz), run_case, &costs, error);
}

const struct bench_suite sample_suite = {
    "sample", "one sample's cost beyond the interrupt, and that of another build (--against)", run};
