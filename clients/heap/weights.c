#include "heap/weights.h"

#include "base/clock.h"
#include <errno.h>
#include <math.h>

enum {
  // A block that an inspection finds free this soon was short-lived. A later one may have been held
  // all along, and says nothing of other frees.
  SHORT_LIFE_MS = 500,
  POOL_AGES = 3, // a pool's survivors that are older than so many mean ages are presumed freed
  LEAST_POOL_AGE_MS = 100,
  LARGEST_LONE_BYTES = KIB,
  LEAST_BALANCED_SURVIVORS = 200,
  MOST_BALANCED_SITES = 16,
};
// With this share of its survivors recaptured, only measured growth makes a stack a leak.
#define SURELY_RECYCLED 0.1
// Less is the calls at the ends of a window.
#define LEAST_GROWTH_SHARE 0.05

static bool has_outlived_window(const struct heap_weighed_block *weighed) {
  return weighed->reach.watched_until_ns != HEAP_NEVER &&
         weighed->block->freed_ns > weighed->reach.watched_until_ns;
}

static int compare_sites(const void *left, const void *right) {
  const struct heap_block *a = ((const struct heap_weighed_block *)left)->block;
  const struct heap_block *b = ((const struct heap_weighed_block *)right)->block;
  if (a->process != b->process)
    return a->process < b->process ? -1 : 1;
  return (a->stack > b->stack) - (a->stack < b->stack);
}

static void count_survivor(struct heap_site *site, const struct heap_weighed_block *weighed) {
  const struct heap_block *block = weighed->block;
  uint64_t unwatched_ns = block->freed_ns - weighed->reach.watched_until_ns;
  site->survivors += block->multiple;
  if (block->freed_ns == HEAP_NEVER || (block->evidence != sonde_HeapEvidence_HEAP_EVIDENCE_CALL &&
                                        unwatched_ns > SHORT_LIFE_MS * NS_PER_MS))
    return;
  site->recaptured += block->multiple;
  site->recaptured_age_ns += block->multiple * (double)unwatched_ns;
}

// Where many of a stack's blocks were seen freed, its youngest survivors are only those whose turn
// had not come, however long before the window's tail they were allocated.
static void lengthen_tail(struct heap_weighed_block *first, const struct heap_weighed_block *end) {
  double freed = 0, survivors = 0, lives_ns = 0;
  for (const struct heap_weighed_block *at = first; at < end; at++) {
    const struct heap_block *block = at->block;
    if (has_outlived_window(at)) {
      survivors += block->multiple;
    } else if (block->freed_ns != HEAP_NEVER) {
      freed += block->multiple;
      lives_ns += block->multiple * (double)(block->freed_ns - block->born_ns);
    }
  }
  for (struct heap_weighed_block *at = first; freed > survivors / 2 && at < end; at++) {
    struct heap_reach *reach = &at->reach;
    uint64_t born_ns = at->block->born_ns;
    if (has_outlived_window(at) &&
        (double)reach->watched_until_ns - (double)born_ns < POOL_AGES * lives_ns / freed)
      *reach = (struct heap_reach){.from_ns = born_ns,
                                   .to_ns = born_ns,
                                   .at_ns = born_ns,
                                   .is_in_tail = true,
                                   .watched_until_ns = reach->watched_until_ns};
  }
}

// Those of a window's tail would make a stack that frees nearly all it takes look like a pool, and
// hide what it leaks. They count only where there is nothing else.
static void learn_site(struct heap_site *site, struct heap_weighed_block *first,
                       const struct heap_weighed_block *end) {
  struct heap_site tail = {0};
  lengthen_tail(first, end);
  for (struct heap_weighed_block *at = first; at < end; at++)
    if (has_outlived_window(at)) {
      at->site = site;
      count_survivor(at->reach.is_in_tail ? &tail : site, at);
    }
  // A large block that is alone of its kind is more likely made once than all the time.
  if (end - first == 1 && first->block->size > LARGEST_LONE_BYTES)
    first->reach.least = first->reach.likely = first->reach.most = 0;
  if (site->survivors == 0)
    *site = tail;
  site->is_doubted = site->recaptured > 0;
}

// Of a window's survivors: how many no free balanced, less those that are not in doubt, and how
// many are in doubt.
struct flow {
  double unbalanced, doubted;
};

static double growth_share(struct flow flow) {
  double share = flow.doubted > 0 ? MIN(flow.unbalanced / flow.doubted, 1) : 0;
  return share < LEAST_GROWTH_SHARE ? 0 : share;
}

// The window that grew most is left out of the whole, since it may have seen a pool fill.
static int weigh_flows(struct heap_weights *weights, const struct heap_windows *windows,
                       sonde_HeapCalls calls) {
  AUTO_FREE struct flow *flows = calloc(windows->count + 1, sizeof *flows);
  if (!flows)
    return -ENOMEM;
  struct heap_weighed_block *end = weights->blocks + weights->count;
  for (const struct heap_weighed_block *at = weights->blocks; at < end; at++) {
    if (!at->site || at->block->calls != calls || at->block->window == PROFILE_NONE)
      continue;
    if (at->site->is_doubted)
      flows[at->block->window].doubted += at->block->multiple;
    else
      flows[at->block->window].unbalanced -= at->block->multiple;
  }
  struct flow all = {0}, most = {0};
  for (size_t i = 0; i < windows->count; i++) {
    flows[i].unbalanced += (double)windows->all[i].net_blocks;
    all = (struct flow){all.unbalanced + flows[i].unbalanced, all.doubted + flows[i].doubted};
    most = flows[i].unbalanced > most.unbalanced ? flows[i] : most;
  }
  double steady =
      growth_share((struct flow){all.unbalanced - most.unbalanced, all.doubted - most.doubted});
  for (struct heap_weighed_block *at = weights->blocks; at < end; at++)
    if (at->block->calls == calls && at->block->window != PROFILE_NONE) {
      at->window_growth = growth_share(flows[at->block->window]);
      at->steady_growth = steady;
    }
  return 0;
}

// In a large pool no survivor may have been recaptured yet. But the windows saw as many older
// blocks freed, and those were some stack's.
static void doubt_balanced_sites(struct heap_weights *weights, size_t site_count,
                                 const struct heap_windows *windows) {
  double freed = 0;
  for (size_t i = 0; i < windows->count; i++)
    freed -= (double)windows->all[i].net_blocks;
  for (const struct heap_weighed_block *at = weights->blocks; at < weights->blocks + weights->count;
       at++)
    if (at->site && !at->site->is_doubted && at->block->calls == sonde_HeapCalls_HEAP_CALLS_MALLOC)
      freed += at->block->multiple;
  for (int round = 0; round < MOST_BALANCED_SITES; round++) {
    struct heap_site *largest = NULL;
    for (struct heap_site *site = weights->sites; site < weights->sites + site_count; site++)
      if (!site->is_doubted && site->survivors >= LEAST_BALANCED_SURVIVORS &&
          site->survivors < 3 * freed && (!largest || site->survivors > largest->survivors))
        largest = site;
    if (!largest)
      return;
    largest->is_doubted = true;
    freed -= largest->survivors;
  }
}

static int compare_times(const void *left, const void *right) {
  const struct heap_block *a = ((const struct heap_weighed_block *)left)->block;
  const struct heap_block *b = ((const struct heap_weighed_block *)right)->block;
  if (a->process != b->process)
    return a->process < b->process ? -1 : 1;
  return (a->born_ns > b->born_ns) - (a->born_ns < b->born_ns);
}

int heap_weights_build(struct heap_weights *weights, const struct heap_observations *seen,
                       uint64_t end_ns) {
  *weights = (struct heap_weights){.blocks = calloc(seen->block_count + 1, sizeof *weights->blocks),
                                   .sites = calloc(seen->block_count + 1, sizeof *weights->sites)};
  if (!weights->blocks || !weights->sites)
    return -ENOMEM;
  struct heap_weighed_block *blocks = weights->blocks;
  for (size_t i = 0; i < seen->block_count; i++)
    if (seen->blocks[i].evidence != sonde_HeapEvidence_HEAP_EVIDENCE_NOT_A_BLOCK)
      blocks[weights->count++] = (struct heap_weighed_block){
          &seen->blocks[i], heap_reach_of(seen, &seen->blocks[i], end_ns), .fit = HEAP_UNFITTED};
  qsort(blocks, weights->count, sizeof *blocks, compare_sites);
  size_t site = 0;
  for (size_t first = 0, end = 0; first < weights->count; first = end) {
    while (end < weights->count && compare_sites(&blocks[first], &blocks[end]) == 0)
      end++;
    learn_site(&weights->sites[site++], blocks + first, blocks + end);
  }
  doubt_balanced_sites(weights, site, &seen->windows[sonde_HeapCalls_HEAP_CALLS_MALLOC]);
  qsort(blocks, weights->count, sizeof *blocks, compare_times);
  int result = 0;
  for (sonde_HeapCalls calls = 0; result == 0 && calls <= _sonde_HeapCalls_MAX; calls++)
    result = weigh_flows(weights, &seen->windows[calls], calls);
  return result;
}

void heap_weights_free(struct heap_weights *weights) {
  free(weights->blocks);
  free(weights->sites);
}

// One large block in a window must not stand for more than the process has.
static double most_that_fit(const struct heap_block *block, const struct heap_process *process) {
  if (!process->usage_count)
    return INFINITY;
  double by_size = process->most_writable_bytes / (double)MAX(block->size, 1U);
  double by_use = process->most_anonymous_bytes / (double)MAX(block->resident_bytes, 1U);
  return MAX(MIN(by_size, by_use), 1);
}

static double extrapolate(const struct heap_reach *reach, const struct heap_fit *fit,
                          double floor) {
  return 1 + MAX(MIN(fit->scale * reach->likely, fit->slack[1] * reach->most),
                 floor * fit->slack[0] * reach->least);
}

struct heap_weight heap_weigh(const struct heap_weighed_block *weighed,
                              const struct heap_process *process, const struct heap_fit *fit) {
  const struct heap_block *block = weighed->block;
  const struct heap_reach *reach = &weighed->reach;
  const struct heap_site *site = weighed->site;
  double multiple = block->multiple;
  double all = extrapolate(reach, fit->is_matched || fit->scale > 1 ? fit : &HEAP_UNFITTED, 1);
  if (!site)
    return (struct heap_weight){multiple * all, multiple};
  double recaptured = site->recaptured / site->survivors;
  double doubt = recaptured > 0 ? MIN(recaptured / SURELY_RECYCLED, 1) : site->is_doubted / 2.0;
  double lasting = MIN(extrapolate(reach, fit, 1 - doubt), most_that_fit(block, process));
  all = MAX(all, lasting);
  if (!site->is_doubted)
    return (struct heap_weight){multiple * all, multiple * lasting,
                                .added = multiple * (lasting - 1)};
  double growth = weighed->steady_growth * (1 - recaptured);
  double age_ns = recaptured > 0 ? site->recaptured_age_ns / site->recaptured : INFINITY;
  age_ns = MIN(POOL_AGES * MAX(age_ns, LEAST_POOL_AGE_MS * NS_PER_MS), 1e18);
  double pooled = recaptured > 0 ? MIN(MIN(all, 1 / recaptured), most_that_fit(block, process)) : 1;
  return (struct heap_weight){multiple * all, multiple * lasting * growth,
                              multiple * pooled * fit->pool_share * (1 - growth),
                              MIN(block->freed_ns, reach->watched_until_ns + (uint64_t)age_ns),
                              multiple * (lasting - 1) * MAX(growth, weighed->window_growth)};
}
