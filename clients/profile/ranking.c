#include "profile/ranking.h"

#include <errno.h>
#include <math.h>
#include <string.h>

void ranking_free(struct ranking *ranking) {
  call_tree_free(&ranking->tree);
  free(ranking->functions);
  *ranking = (struct ranking){0};
}

double ranking_change(const struct ranking *ranking, const uint64_t counts[SIDE_COUNT]) {
  return call_tree_share(&ranking->tree, SIDE_NEW, counts[SIDE_NEW]) -
         call_tree_share(&ranking->tree, SIDE_OLD, counts[SIDE_OLD]);
}

static void count_node(struct ranking *ranking, const struct call_node *node, bool is_outermost) {
  const struct call_tree *tree = &ranking->tree;
  // Time in a state such as "sleeping" belongs to the function that waited.
  bool is_state = tree->frames[node->frame].kind == FRAME_STATE;
  struct ranked_function *function =
      &ranking->functions[is_state ? tree->nodes[node->parent].frame : node->frame];
  for (int side = 0; side < SIDE_COUNT; side++) {
    function->self[side] += node->self[side];
    if (is_outermost && !is_state)
      function->total[side] += node->total[side];
  }
}

// `active` counts each frame's appearances on the current path.
static void count_tree(struct ranking *ranking, uint32_t *active) {
  for (struct call_walk walk = {0}; call_tree_step(&ranking->tree, &walk);) {
    const struct call_node *node = &ranking->tree.nodes[walk.node];
    if (walk.is_leaving)
      active[node->frame]--;
    else
      count_node(ranking, node, active[node->frame]++ == 0);
  }
}

static double size_of(const struct ranking *ranking, const uint64_t weights[SIDE_COUNT]) {
  return ranking->tree.profiles[SIDE_OLD] ? fabs(comparison_change(&ranking->comparison, weights))
                                          : (double)weights[SIDE_NEW];
}

static int compare_weights(const struct ranking *ranking, const uint64_t a[SIDE_COUNT],
                           const uint64_t b[SIDE_COUNT], bool only_real) {
  double first = size_of(ranking, a), second = size_of(ranking, b);
  if (only_real && ranking->tree.profiles[SIDE_OLD]) {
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
  struct call_tree *tree = &ranking->tree;
  int result = call_tree_build(tree, profile, old, TREE_MERGED, error);
  if (result < 0)
    return result;
  AUTO_FREE uint32_t *active = calloc(tree->frame_count + 1, sizeof *active);
  ranking->functions = calloc(tree->frame_count + 1, sizeof *ranking->functions);
  if (!active || !ranking->functions)
    return ERROR(error, -ENOMEM, "out of memory");
  count_tree(ranking, active);
  if (old)
    ranking->comparison = comparison_make(profile, old);

  for (uint32_t i = 0; i < tree->frame_count; i++) {
    struct ranked_function function = ranking->functions[i];
    function.frame = &tree->frames[i];
    if (size_of(ranking, function.self) > 0 || size_of(ranking, function.total) > 0)
      ranking->functions[ranking->count++] = function;
  }
  qsort_r(ranking->functions, ranking->count, sizeof *ranking->functions, compare_by_self, ranking);
  return 0;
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
