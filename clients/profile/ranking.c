#include "profile/ranking.h"

#include <errno.h>
#include <math.h>
#include <string.h>

void ranking_free(struct ranking *ranking) {
  for (int side = 0; side < SIDE_COUNT; side++)
    calls_free(&ranking->calls[side]);
  call_frames_free(&ranking->frames);
  free(ranking->functions);
  *ranking = (struct ranking){0};
}

double ranking_share(const struct ranking *ranking, enum side side, uint64_t weight) {
  return ranking->total[side] ? (double)weight / (double)ranking->total[side] : 0;
}

double ranking_change(const struct ranking *ranking, const uint64_t counts[SIDE_COUNT]) {
  return ranking_share(ranking, SIDE_NEW, counts[SIDE_NEW]) -
         ranking_share(ranking, SIDE_OLD, counts[SIDE_OLD]);
}

struct frame_total {
  uint64_t weight;
  uint32_t active;
};

static void count_call(void *context, struct call call) {
  struct frame_total *total = (struct frame_total *)context + call.callee;
  call_count_once(call, &total->active, &total->weight);
}

// Time in a state such as "sleeping" belongs to the function that waited.
static int count_side(struct ranking *ranking, enum side side) {
  const struct profile *profile = ranking->profiles[side];
  AUTO_FREE struct frame_total *totals = calloc(ranking->frames.count + 1, sizeof *totals);
  if (!totals)
    return -ENOMEM;
  calls_visit(&ranking->calls[side], count_call, totals);
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++) {
    const struct profile_sample *sample = profile_sample(profile, i);
    uint64_t weight = profile_weight(profile, sample);
    uint32_t leaf = weight ? calls_leaf(&ranking->calls[side], sample) : 0;
    ranking->total[side] += weight;
    ranking->functions[leaf].self[side] += weight;
    totals[leaf].weight += sample->stack == PROFILE_NONE ? weight : 0;
  }
  for (uint32_t i = 0; i < ranking->frames.count; i++)
    ranking->functions[i].total[side] = totals[i].weight;
  return ranking->calls[side].resolver.result;
}

static int count_sides(struct ranking *ranking) {
  int result = 0;
  for (enum side side = 0; result == 0 && side < SIDE_COUNT && ranking->profiles[side]; side++)
    result = calls_build(&ranking->calls[side], &ranking->frames, ranking->profiles[side], side);
  if (!(ranking->functions = calloc(ranking->frames.count + 1, sizeof *ranking->functions)))
    return -ENOMEM;
  for (enum side side = 0; result == 0 && side < SIDE_COUNT && ranking->profiles[side]; side++)
    result = count_side(ranking, side);
  return result;
}

static double size_of(const struct ranking *ranking, const uint64_t weights[SIDE_COUNT]) {
  return ranking->profiles[SIDE_OLD] ? fabs(comparison_change(&ranking->comparison, weights))
                                     : (double)weights[SIDE_NEW];
}

static int compare_weights(const struct ranking *ranking, const uint64_t a[SIDE_COUNT],
                           const uint64_t b[SIDE_COUNT], bool only_real) {
  double first = size_of(ranking, a), second = size_of(ranking, b);
  if (only_real && ranking->profiles[SIDE_OLD]) {
    first *= comparison_is_real(&ranking->comparison, a);
    second *= comparison_is_real(&ranking->comparison, b);
  }
  return (first < second) - (first > second);
}

static int compare_names(const struct ranked_function *a, const struct ranked_function *b) {
  return strcmp(a->frame->name, b->frame->name) ?: (int)a->frame->kind - (int)b->frame->kind;
}

static int compare_by_self(const void *left, const void *right, void *ranking) {
  const struct ranked_function *a = left, *b = right;
  return compare_weights(ranking, a->self, b->self, true)
             ?: compare_weights(ranking, a->total, b->total, true)
             ?: compare_weights(ranking, a->self, b->self, false)
             ?: compare_weights(ranking, a->total, b->total, false) ?: compare_names(a, b);
}

static int compare_by_total(const void *left, const void *right, void *ranking) {
  const struct ranked_function *a = left, *b = right;
  return compare_weights(ranking, a->total, b->total, true) ?: compare_by_self(a, b, ranking);
}

void ranking_sort_by_total(struct ranking *ranking) {
  qsort_r(ranking->functions, ranking->count, sizeof *ranking->functions, compare_by_total,
          ranking);
}

int ranking_build(struct ranking *ranking, const struct profile *profile, const struct profile *old,
                  struct error *error) {
  ranking->profiles[SIDE_NEW] = profile;
  ranking->profiles[SIDE_OLD] = old;
  int result = count_sides(ranking);
  if (result == -E2BIG)
    return ERROR(error, result, "the profile has over %u frames", LIMIT_CALL_TREE_STEPS);
  if (result < 0)
    return ERROR(error, result, "out of memory");
  if (old)
    ranking->comparison = comparison_make(profile, old);

  for (uint32_t i = 0; i < ranking->frames.count; i++) {
    struct ranked_function function = ranking->functions[i];
    function.frame = &ranking->frames.all[i];
    if (size_of(ranking, function.self) > 0 || size_of(ranking, function.total) > 0)
      ranking->functions[ranking->count++] = function;
  }
  qsort_r(ranking->functions, ranking->count, sizeof *ranking->functions, compare_by_self, ranking);
  return 0;
}

bool name_is_offset(const char *name) {
  return strstr(name, "+0x");
}

bool name_starts_threads(const char *name) {
  static const char *const roots[] = {
      "_start",
      "_dl_start_user",
      "__libc_start_main",
      "__libc_start_main_impl",
      "__libc_start_call_main",
      "start_thread",
      "thread_start",
      "clone",
      "__clone",
      "clone3",
      "__clone3",
      "runtime.goexit",
      "runtime.mstart",
  };
  size_t length = strcspn(name, "+@ ");
  if (length > 5 && strncmp(name + length - 5, ".abi0", 5) == 0)
    length -= 5;
  for (size_t i = 0; i < ARRAY_SIZE(roots); i++)
    if (strlen(roots[i]) == length && strncmp(name, roots[i], length) == 0)
      return true;
  return false;
}
