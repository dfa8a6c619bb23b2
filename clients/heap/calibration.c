#include "heap/calibration.h"

#include <math.h>

enum {
  NOISE_BYTES = 48 * KIB, // stacks, caches and pages that are partly used
  BISECTIONS = 24,
  SCALE_PER_BLOCK = 16, // each survivor that was seen allows so much more of a scale
};
#define LEAST_SCALE 1e-3

// The share of what a block stands for that had been allocated by then.
static double born_by(const struct heap_reach *reach, uint64_t time_ns) {
  return time_ns >= reach->to_ns ? 1
         : time_ns <= reach->from_ns
             ? 0
             : (double)(time_ns - reach->from_ns) / (double)(reach->to_ns - reach->from_ns);
}

double heap_resident_growth(const struct heap_weighed_block *blocks, size_t count,
                            const struct heap_process *process, const struct heap_fit *fit,
                            uint64_t from_ns, uint64_t to_ns) {
  double growth = 0;
  for (const struct heap_weighed_block *at = blocks; at < blocks + count; at++) {
    const struct heap_block *block = at->block;
    // A freed block stays resident, unless it is a mapping.
    bool is_gone = block->freed_ns <= to_ns;
    if (block->freed_ns <= from_ns || (is_gone && block->calls != sonde_HeapCalls_HEAP_CALLS_MMAP))
      continue;
    struct heap_weight weight = heap_weigh(at, process, fit);
    // In a process that was running already, a pool's new blocks replace ones that were never seen.
    double pooled = process->is_new_program ? weight.pooled : 0;
    double after = weight.kept + (weight.pooled_until_ns > to_ns ? pooled : 0);
    double before = weight.kept + (weight.pooled_until_ns > from_ns ? pooled : 0);
    uint64_t resident_before =
        block->born_ns <= from_ns ? block->baseline_resident_bytes : block->resident_bytes;
    growth += (is_gone ? 0 : after) * born_by(&at->reach, to_ns) * (double)block->resident_bytes -
              before * born_by(&at->reach, from_ns) * (double)resident_before;
  }
  return growth;
}

struct problem {
  const struct heap_weighed_block *blocks;
  size_t count;
  const struct heap_process *process;
  double growth;
  struct heap_fit fit;
};

static double excess(const struct problem *problem) {
  const struct heap_process *process = problem->process;
  return heap_resident_growth(problem->blocks, problem->count, process, &problem->fit,
                              process->baseline.time_ns, process->peak.time_ns) -
         problem->growth;
}

// Leaves `*parameter` where the excess is nearest to 0. Returns whether it got there.
static bool solve(struct problem *problem, double *parameter, double low, double high) {
  for (int i = 0; i < BISECTIONS; i++) {
    *parameter = sqrt(low * high);
    *(excess(problem) < 0 ? &low : &high) = *parameter;
  }
  return fabs(excess(problem)) <= NOISE_BYTES;
}

// Kish's effective number of the extrapolated survivors.
static double effective_count(const struct problem *problem, double doubted) {
  struct heap_fit fit = HEAP_UNFITTED;
  fit.doubted = doubted;
  double sum = 0, squares = 0;
  for (size_t i = 0; i < problem->count; i++) {
    const struct heap_weighed_block *at = &problem->blocks[i];
    if (at->reach.likely == 0 || at->block->freed_ns <= problem->process->peak.time_ns)
      continue;
    double bytes = heap_weigh(at, problem->process, &fit).kept * (double)at->block->resident_bytes;
    sum += bytes;
    squares += bytes * bytes;
  }
  return squares > 0 ? sum * sum / squares : 0;
}

static bool scale_up(struct problem *problem, double count) {
  return count > 0 && solve(problem, &problem->fit.scale, 1, SCALE_PER_BLOCK * count);
}

struct heap_fit heap_calibrate(const struct heap_weighed_block *blocks, size_t count,
                               const struct heap_process *process, bool *is_fitted) {
  struct problem problem = {
      blocks, count, process,
      (double)(process->peak.anonymous_bytes - process->baseline.anonymous_bytes), HEAP_UNFITTED};
  struct heap_fit *fit = &problem.fit;
  *is_fitted = false;
  if (!process->has_baseline || process->last.time_ns == process->baseline.time_ns)
    return *fit;
  // Without growth there is no peak to measure up to.
  struct heap_process flat = *process;
  if (problem.growth <= NOISE_BYTES) {
    flat.peak.time_ns = flat.last.time_ns;
    problem.process = &flat;
  }
  double first_excess = excess(&problem), survivors = effective_count(&problem, 0);
  double slack = 1.3 + 2 / sqrt(MAX(survivors, 1));
  if (fabs(first_excess) <= MAX(problem.growth > 2 * NOISE_BYTES ? 0 : NOISE_BYTES, 1))
    return *fit;
  if (first_excess > 0) {
    // A leak that fills free space does not grow the process, so the timing's lower bound holds.
    fit->slack[0] = 0;
    struct problem bounded = problem;
    bounded.fit.scale = 0;
    bounded.fit.slack[0] = 1 / (slack * slack);
    if (excess(&bounded) > NOISE_BYTES)
      fit->slack[0] = 1;
    *is_fitted = solve(&problem, &fit->scale, LEAST_SCALE, 1);
    return *fit;
  }
  if (process->has_hidden_heap)
    return *fit;
  fit->slack[1] = slack;
  if ((*is_fitted = scale_up(&problem, survivors)))
    return *fit;
  // What is left can have gone only to stacks that free some of their blocks late.
  double doubted = effective_count(&problem, 1);
  struct heap_fit plain = *fit;
  fit->doubted = 1;
  fit->scale = 1;
  if (doubted > 2 * survivors)
    *is_fitted = excess(&problem) > 0 ? solve(&problem, &fit->doubted, 1e-6, 1)
                                      : scale_up(&problem, doubted);
  if (*is_fitted)
    return *fit;
  // Growth far out of reach is something else's, and no reason to take the upper bound.
  *fit = plain;
  return survivors > 0 && -excess(&problem) < problem.growth / 2 ? plain : HEAP_UNFITTED;
}
