#include "heap/estimate.h"

#include "heap/growth.h"
#include "profile/amount.h"
#include "profile/heap_profile.h"
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
  LEAST_GROWTH_BYTES = 256 * KIB // less is not worth explaining
};

struct builder {
  struct heap_estimate *estimate;
  struct aggregate *samples;
  const struct heap_process *process;
  const struct heap_observations *seen;
  uint64_t end_ns;
  uint64_t released_ns; // when the process's end freed all it had; or HEAP_NEVER
  double held_variance;
  double resident_bytes; // of the process's held blocks, as of its last measurement
  double spare_objects;  // of rounding
};

static uint64_t whole(double number) {
  return (uint64_t)MAX(MIN(number + 0.5, 1e18), 0);
}

static int add_row(struct builder *builder, struct timed_sample row, const char *state,
                   uint64_t at_ns) {
  row.sample.state = state;
  row.at_ns = MIN(at_ns, builder->end_ns);
  return sample_table_add_timed(&builder->samples->table, &row);
}

// In an aggregate, `time_ns` is what becomes a profile's `events`.
static int add_life(struct builder *builder, const struct heap_block *block, double weight,
                    uint64_t born_ns, uint64_t freed_ns) {
  if (weight <= 0)
    return 0;
  double objects = block->is_part ? 0 : weight;
  uint64_t counted = whole(objects + builder->spare_objects);
  builder->spare_objects += objects - (double)counted;
  struct timed_sample row = {{.thread = block->thread,
                              .stack = block->stack,
                              .count = whole(weight * (double)block->size),
                              .time_ns = counted}};
  freed_ns = MIN(freed_ns, builder->released_ns);
  if (freed_ns == HEAP_NEVER)
    return add_row(builder, row, HEAP_STATE_HELD, born_ns);
  return add_row(builder, row, HEAP_STATE_ALLOCATED, born_ns)
             ?: add_row(builder, row, HEAP_STATE_FREED, MAX(born_ns, freed_ns));
}

static uint64_t pool_end(const struct builder *builder, const struct heap_weight *weight,
                         const struct heap_block *block) {
  return block->freed_ns == HEAP_NEVER &&
                 weight->pooled_until_ns >= MIN(builder->end_ns, builder->process->ended_ns)
             ? HEAP_NEVER
             : weight->pooled_until_ns;
}

static double held_of(const struct builder *builder, const struct heap_block *block,
                      const struct heap_weight *weight) {
  if (block->freed_ns != HEAP_NEVER || builder->released_ns != HEAP_NEVER)
    return 0;
  return weight->kept + (pool_end(builder, weight, block) == HEAP_NEVER ? weight->pooled : 0);
}

static void add_figures(struct builder *builder, const struct heap_weighed_block *weighed,
                        const struct heap_weight *weight) {
  const struct heap_block *block = weighed->block;
  struct heap_estimate *estimate = builder->estimate;
  struct heap_fit low = {0, {1, 1}, true, 0}, high = {1e9, {1, 1}, true, 1};
  struct heap_weight least = heap_weigh(weighed, builder->process, &low);
  struct heap_weight most = heap_weigh(weighed, builder->process, &high);
  double size = (double)block->size, held = held_of(builder, block, weight);
  estimate->held_samples += held > 0;
  estimate->held_bytes += held * size;
  estimate->fitted_bytes += weighed->fit.is_matched && held > block->multiple ? held * size : 0;
  const struct heap_process *process = builder->process;
  // In a process that was running already, a pool's new blocks replace ones that were never seen.
  if (process->usage_count && held > 0)
    builder->resident_bytes +=
        (process->is_new_program ? held : weight->kept) * (double)block->resident_bytes *
        heap_reach_share_by(&weighed->reach, process->usages[process->usage_count - 1].time_ns);
  estimate->least_held_bytes += held_of(builder, block, &least) * size;
  estimate->most_held_bytes += held_of(builder, block, &most) * size;
  estimate->allocated_bytes += weight->allocated * size;
  estimate->least_allocated_bytes += least.allocated * size;
  estimate->most_allocated_bytes += most.allocated * size;
  builder->held_variance += MAX(held * (held - 1), 0) * size * size;
}

static int add_block(struct builder *builder, const struct heap_weighed_block *weighed) {
  const struct heap_block *block = weighed->block;
  struct heap_weight weight = heap_weigh(weighed, builder->process, &weighed->fit);
  add_figures(builder, weighed, &weight);
  uint64_t at_ns = weighed->reach.at_ns;
  bool is_extrapolated = weight.kept > block->multiple;
  return add_life(builder, block, weight.kept, is_extrapolated ? at_ns : block->born_ns,
                  block->freed_ns)
             ?: add_life(builder, block, weight.pooled, block->born_ns,
                         pool_end(builder, &weight, block))
             ?: add_life(builder, block, weight.allocated - weight.kept - weight.pooled, at_ns,
                         at_ns);
}

// A page has objects to count only if it has an owner.
static int add_page(struct builder *builder, const struct heap_page *page, double bytes) {
  const struct heap_touch *touch = page->touch;
  const struct heap_process *process = builder->process;
  struct heap_estimate *estimate = builder->estimate;
  struct heap_block block = {touch->thread, touch->stack, .is_part = true, .size = 1};
  if (page->owner && page->owner->size)
    block = *page->owner;
  else if (aggregate_mark_stack(builder->samples, MODULE_OF_FIRST_TOUCH, &block.stack) < 0)
    return -ENOMEM;
  bool is_measured = touch->time_ns <= process->usages[process->usage_count - 1].time_ns;
  builder->resident_bytes += is_measured ? bytes : 0;
  double weight = bytes / (double)(block.size + block.overhead_bytes);
  double allocated = weight * (double)block.size;
  double held = builder->released_ns == HEAP_NEVER ? allocated : 0;
  *(block.is_part ? &estimate->touched_bytes : &estimate->fitted_bytes) += held;
  estimate->held_bytes += held;
  estimate->most_held_bytes += held;
  estimate->allocated_bytes += allocated;
  estimate->most_allocated_bytes += allocated;
  return add_life(builder, &block, weight, touch->time_ns, HEAP_NEVER);
}

static int add_process(struct builder *builder, struct heap_weighed_block *blocks, size_t count,
                       const struct heap_touch *touches, size_t touch_count) {
  const struct heap_process *process = builder->process;
  builder->resident_bytes = 0;
  struct heap_growth fitted;
  int result = heap_growth_fit(&fitted, builder->seen, process, blocks, count, touches, touch_count,
                               builder->end_ns);
  AUTO_FREE struct heap_page *pages = fitted.pages;
  for (size_t i = 0; result == 0 && i < count; i++)
    result = add_block(builder, &blocks[i]);
  for (size_t i = 0; result == 0 && i < fitted.count; i++)
    if (pages[i].verdict == HEAP_PAGE_SHOWN)
      result = add_page(builder, &pages[i], fitted.scale * heap_touch_bytes(pages[i].touch));
  if (!process->usage_count || builder->released_ns != HEAP_NEVER)
    return result;
  double growth = process->usages[process->usage_count - 1].anonymous_bytes -
                  (process->is_new_program ? 0 : process->usages->anonymous_bytes);
  builder->estimate->growth_bytes += growth;
  builder->estimate->explained_bytes += MAX(MIN(builder->resident_bytes, growth), 0);
  return result;
}

static void count_gaps(struct heap_estimate *estimate, const struct heap_observations *seen,
                       uint64_t end_ns) {
  estimate->probed_share = 1;
  for (const struct heap_windows *at = seen->windows;
       at < seen->windows + ARRAY_SIZE(seen->windows); at++)
    if (at->count) {
      estimate->gaps += at->count - !at->all[at->count - 1].end_ns;
      estimate->probed_share = MIN(estimate->probed_share, heap_probed_share(at, end_ns));
    }
}

static int compare_places(const void *left, const void *right) {
  const struct heap_touch *a = left, *b = right;
  if (a->process != b->process)
    return a->process < b->process ? -1 : 1;
  return (a->address > b->address) - (a->address < b->address);
}

int heap_estimate_build(struct heap_estimate *estimate, const struct heap_observations *seen,
                        struct aggregate *samples, uint64_t end_ns, bool has_target_exited) {
  *estimate = (struct heap_estimate){0};
  struct builder builder = {estimate, samples, .seen = seen,
                            .end_ns = MAX(end_ns, seen->latest_ns)};
  CLEANUP(heap_weights_free) struct heap_weights weights;
  int result = heap_weights_build(&weights, seen, builder.end_ns);
  AUTO_FREE struct heap_touch *touches = calloc(seen->touch_count + 1, sizeof *touches);
  if (!touches)
    return -ENOMEM;
  if (seen->touch_count)
    memcpy(touches, seen->touches, seen->touch_count * sizeof *touches);
  qsort(touches, seen->touch_count, sizeof *touches, compare_places);
  const struct heap_touch *next_touch = touches;
  for (size_t i = 0, first = 0, end = 0; result == 0 && i < seen->process_count; i++, first = end) {
    while (end < weights.count && weights.blocks[end].block->process == i)
      end++;
    const struct heap_touch *first_touch = next_touch;
    while (next_touch < touches + seen->touch_count && next_touch->process == i)
      next_touch++;
    builder.process = &seen->processes[i];
    builder.released_ns =
        has_target_exited && !builder.process->has_execed ? HEAP_NEVER : builder.process->ended_ns;
    result = add_process(&builder, weights.blocks + first, end - first, first_touch,
                         (size_t)(next_touch - first_touch));
  }
  double error = 2 * sqrt(builder.held_variance);
  estimate->least_held_bytes =
      MAX(MIN(estimate->least_held_bytes, estimate->held_bytes - error), 0);
  estimate->most_held_bytes = MAX(estimate->most_held_bytes, estimate->held_bytes + error);
  estimate->least_allocated_bytes = MIN(estimate->least_allocated_bytes, estimate->allocated_bytes);
  estimate->most_allocated_bytes = MAX(estimate->most_allocated_bytes, estimate->allocated_bytes);
  count_gaps(estimate, seen, builder.end_ns);
  double unexplained = estimate->gaps ? estimate->growth_bytes - estimate->explained_bytes : 0;
  estimate->most_held_bytes = MAX(estimate->most_held_bytes, estimate->held_bytes + unexplained);
  return result;
}

static struct amount bytes(double number) {
  return amount_in("bytes", number);
}

static void describe_amount(struct buffer *out, const char *what, double likely, double least,
                            double most) {
  bool is_exact = most - least <= likely / 100;
  buffer_printf(out, "%s%s %s", is_exact ? "" : "about ", bytes(likely).text, what);
  if (!is_exact)
    buffer_printf(out, " (%s to %s)", bytes(least).text, bytes(most).text);
}

void heap_estimate_describe(const struct heap_estimate *estimate, struct buffer *out) {
  bool is_scaled = estimate->fitted_bytes > estimate->held_bytes / 2;
  if (is_scaled)
    buffer_printf(out, "about %s held (%" PRIu64 " blocks seen, scaled to the measured growth)",
                  bytes(estimate->held_bytes).text, estimate->held_samples);
  else
    describe_amount(out, "held", estimate->held_bytes, estimate->least_held_bytes,
                    estimate->most_held_bytes);
  buffer_append_text(out, " of ");
  describe_amount(out, "allocated", estimate->allocated_bytes, estimate->least_allocated_bytes,
                  estimate->most_allocated_bytes);
  if (estimate->growth_bytes < LEAST_GROWTH_BYTES)
    buffer_append_text(out, "; the target did not grow");
  else
    buffer_printf(out, "; that explains %.0f%% of the %s that the target grew by",
                  MIN(100 * estimate->explained_bytes / estimate->growth_bytes, 100),
                  bytes(estimate->growth_bytes).text);
  if (estimate->touched_bytes > 0)
    buffer_printf(
        out,
        "; of the bytes held, %s were not seen allocated, and are under " PROFILE_FIRST_TOUCH_NAME
        " with the code that first used their pages",
        bytes(estimate->touched_bytes).text);
  if (estimate->gaps)
    buffer_printf(out,
                  "; to spare the target, probed for %.1f%% of the time, with %" PRIu64 " gap%s",
                  100 * estimate->probed_share, estimate->gaps, estimate->gaps == 1 ? "" : "s");
}

void heap_estimate_add_json(const struct heap_estimate *estimate, struct json_builder *json) {
  json_object *memory = json_add(json, json->root, "memory", json_object_new_object());
  json_add_number(json, memory, "held_bytes", whole(estimate->held_bytes));
  json_add_number(json, memory, "least_held_bytes", whole(estimate->least_held_bytes));
  json_add_number(json, memory, "most_held_bytes", whole(estimate->most_held_bytes));
  json_add_number(json, memory, "held_samples", estimate->held_samples);
  json_add_number(json, memory, "scaled_to_growth_bytes", whole(estimate->fitted_bytes));
  json_add_number(json, memory, "first_touch_bytes", whole(estimate->touched_bytes));
  json_add_number(json, memory, "allocated_bytes", whole(estimate->allocated_bytes));
  json_add_number(json, memory, "least_allocated_bytes", whole(estimate->least_allocated_bytes));
  json_add_number(json, memory, "most_allocated_bytes", whole(estimate->most_allocated_bytes));
  json_add_number(json, memory, "growth_bytes", whole(estimate->growth_bytes));
  json_add_number(json, memory, "explained_bytes", whole(estimate->explained_bytes));
  json_add_number(json, memory, "gaps", estimate->gaps);
  json_add(json, memory, "probed_share", json_object_new_double(estimate->probed_share));
}
