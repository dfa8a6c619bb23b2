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
};
// With this share of its survivors recaptured, nothing of a stack counts as a leak.
#define ALL_RECYCLED 0.2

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

// Those of a window's tail would make a stack that frees nearly all it takes look like a pool, and
// hide what it leaks. They count only where there is nothing else.
static void learn_site(struct heap_site *site, struct heap_weighed_block *first,
                       const struct heap_weighed_block *end) {
  struct heap_site tail = {0};
  for (struct heap_weighed_block *at = first; at < end; at++)
    if (has_outlived_window(at)) {
      at->site = site;
      count_survivor(at->reach.is_in_tail ? &tail : site, at);
    }
  if (site->survivors == 0)
    *site = tail;
}

static void share_out_frees(struct heap_weights *weights, const struct heap_windows *windows) {
  double freed = 0, suspects = 0;
  for (size_t i = 0; i < windows->count; i++)
    freed -= (double)windows->all[i].net_blocks;
  for (const struct heap_weighed_block *at = weights->blocks; at < weights->blocks + weights->count;
       at++)
    if (at->site && at->block->calls == sonde_HeapCalls_HEAP_CALLS_MALLOC) {
      freed += at->block->multiple;
      suspects += at->site->recaptured > 0 ? at->block->multiple : 0;
    }
  for (size_t i = 0; suspects > 0 && i < weights->count; i++)
    weights->sites[i].least_recycled = MAX(MIN(freed / suspects, 1), 0);
}

int heap_weights_build(struct heap_weights *weights, const struct heap_observations *seen,
                       uint64_t end_ns) {
  *weights = (struct heap_weights){.blocks = calloc(seen->block_count + 1, sizeof *weights->blocks),
                                   .sites = calloc(seen->block_count + 1, sizeof *weights->sites)};
  if (!weights->blocks || !weights->sites)
    return -ENOMEM;
  for (const struct heap_block *at = seen->blocks; at < seen->blocks + seen->block_count; at++)
    if (at->evidence != sonde_HeapEvidence_HEAP_EVIDENCE_NOT_A_BLOCK)
      weights->blocks[weights->count++] =
          (struct heap_weighed_block){at, heap_reach_of(seen, at, end_ns)};
  struct heap_weighed_block *blocks = weights->blocks;
  qsort(blocks, weights->count, sizeof *blocks, compare_sites);
  for (size_t first = 0, end = 0, site = 0; first < weights->count; first = end) {
    while (end < weights->count && compare_sites(&blocks[first], &blocks[end]) == 0)
      end++;
    learn_site(&weights->sites[site++], blocks + first, blocks + end);
  }
  share_out_frees(weights, &seen->windows[sonde_HeapCalls_HEAP_CALLS_MALLOC]);
  return 0;
}

void heap_weights_free(struct heap_weights *weights) {
  free(weights->blocks);
  free(weights->sites);
}

// One large block in a window must not stand for more than the process has.
static double most_that_fit(const struct heap_block *block, const struct heap_process *process) {
  if (!process->has_usage)
    return INFINITY;
  double by_size = (double)process->peak.writable_bytes / (double)MAX(block->size, 1U);
  double by_use = (double)process->peak.anonymous_bytes / (double)MAX(block->resident_bytes, 1U);
  return MAX(MIN(by_size, by_use), 1);
}

struct heap_weight heap_weigh(const struct heap_weighed_block *weighed,
                              const struct heap_process *process, const struct heap_fit *fit) {
  const struct heap_block *block = weighed->block;
  const struct heap_reach *reach = &weighed->reach;
  double all = 1 + MAX(MIN(fit->scale * reach->likely, fit->slack[1] * reach->most),
                       fit->slack[0] * reach->least);
  struct heap_weight weight = {.allocated = block->multiple * all};
  if (block->freed_ns != HEAP_NEVER && !weighed->site) {
    weight.kept = block->multiple;
    return weight;
  }
  all = MIN(all, most_that_fit(block, process));
  const struct heap_site *site = weighed->site;
  if (!site || site->recaptured == 0) {
    weight.kept = block->multiple * all;
    return weight;
  }
  double recaptured = site->recaptured / site->survivors;
  double recycled = MIN(recaptured / ALL_RECYCLED, 1);
  if (block->freed_ns == HEAP_NEVER)
    recycled *= 1 - fit->doubted * (1 - recaptured);
  if (block->calls == sonde_HeapCalls_HEAP_CALLS_MALLOC)
    recycled = MAX(recycled, site->least_recycled);
  double age_ns = MAX(site->recaptured_age_ns / site->recaptured, LEAST_POOL_AGE_MS * NS_PER_MS);
  weight.kept = block->multiple * all * (1 - recycled);
  weight.pooled = block->multiple * MIN(all, 1 / recaptured) * recycled;
  weight.pooled_until_ns =
      MIN(block->freed_ns, reach->watched_until_ns + (uint64_t)(POOL_AGES * age_ns));
  return weight;
}
