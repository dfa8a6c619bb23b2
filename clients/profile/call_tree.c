#include "profile/call_tree.h"

#include "base/array.h"
#include "base/hash.h"
#include "profile/sample_totals.h"
#include <errno.h>

// Limit: distinct call paths; less where memory is short. Past it: an output is folded.
#define LIMIT_CALL_TREE_NODES 16000000U

enum {
  NODES_FOR_A_ROW = 4 // fit in the memory that a profile's row is allowed
};

// The node that a stack last led to, and the node that the path to it started from, plus one.
struct known_stack {
  uint32_t node, origin;
};

// Adds one profile to a tree. After a failure every step yields index 0.
struct builder {
  struct call_tree *tree;
  const struct profile *profile;
  enum call_tree_style style;
  struct known_stack *stacks;
  uint32_t *pending; // stacks between a sample and its nearest known caller
  struct frame_resolver resolver;
};

void call_tree_free(struct call_tree *tree) {
  call_frames_free(&tree->frames);
  free(tree->nodes);
  free(tree->slots);
  *tree = (struct call_tree){0};
}

static uint32_t *child_slot(const struct call_tree *tree, uint32_t parent, uint32_t frame) {
  size_t mask = tree->slot_count - 1;
  for (size_t at = hash_u64(((uint64_t)parent << 32 | frame) ^ hash_secret) & mask;;
       at = (at + 1) & mask) {
    const struct call_node *node = &tree->nodes[tree->slots[at]];
    if (!tree->slots[at] || (node->parent == parent && node->frame == frame))
      return &tree->slots[at];
  }
}

// A node's first child is found through the node, which spares most nodes the hash table.
static int reserve_nodes(struct call_tree *tree, size_t wanted) {
  if (ARRAY_RESERVE(tree->nodes, tree->node_capacity, wanted) < 0)
    return -ENOMEM;
  if (wanted <= tree->slot_count / 4 * 3)
    return 0;
  size_t slot_count = 64;
  while (slot_count / 4 * 3 < wanted)
    slot_count *= 2;
  uint32_t *slots = calloc(slot_count, sizeof *slots);
  if (!slots)
    return -ENOMEM;
  free(tree->slots);
  tree->slots = slots;
  tree->slot_count = slot_count;
  for (uint32_t i = 1; i < tree->node_count; i++)
    if (tree->nodes[tree->nodes[i].parent].first_child != i)
      *child_slot(tree, tree->nodes[i].parent, tree->nodes[i].frame) = i;
  return 0;
}

static uint32_t add_child(struct builder *builder, uint32_t parent, uint32_t frame,
                          bool is_inlined) {
  struct call_tree *tree = builder->tree;
  if (tree->node_count >= LIMIT_CALL_TREE_NODES ||
      (tree->node_count % 4096 == 0 && !profile_rows_fit(tree->node_count / NODES_FOR_A_ROW)) ||
      ++builder->resolver.steps > LIMIT_CALL_TREE_STEPS)
    return frame_resolver_fail(&builder->resolver, -E2BIG);
  if (builder->resolver.result || reserve_nodes(tree, tree->node_count + 1) < 0)
    return frame_resolver_fail(&builder->resolver, -ENOMEM);

  uint32_t first = tree->nodes[parent].first_child;
  uint32_t *slot = !first || tree->nodes[first].frame == frame ? &tree->nodes[parent].first_child
                                                               : child_slot(tree, parent, frame);
  if (*slot) {
    tree->nodes[*slot].is_inlined &= is_inlined;
    return *slot;
  }
  *slot = tree->node_count++;
  struct call_node *node = &tree->nodes[*slot];
  *node = (struct call_node){.parent = parent,
                             .frame = frame,
                             .depth = tree->nodes[parent].depth + 1,
                             .is_inlined = is_inlined};
  if (first) {
    node->next_sibling = tree->nodes[first].next_sibling;
    tree->nodes[first].next_sibling = *slot;
  }
  return *slot;
}

static uint32_t add_stack(struct builder *builder, uint32_t origin, uint32_t stack) {
  size_t pending = 0;
  for (; stack != PROFILE_NONE && builder->stacks[stack].origin != origin + 1;
       stack = profile_stack(builder->profile, stack).caller)
    builder->pending[pending++] = stack;

  uint32_t node = stack == PROFILE_NONE ? origin : builder->stacks[stack].node;
  while (pending-- > 0 && !builder->resolver.result) {
    stack = builder->pending[pending];
    uint32_t index = profile_stack(builder->profile, stack).location;
    struct frame_run run = frame_resolver_location(&builder->resolver, index);
    for (uint32_t i = 0; i < run.count && !builder->resolver.result; i++)
      node = add_child(builder, node, builder->resolver.runs[run.first + i], i > 0);
    builder->stacks[stack] = (struct known_stack){node, origin + 1};
  }
  return node;
}

static void add_sample(struct builder *builder, const struct profile_sample *sample,
                       enum side side) {
  uint32_t node = 0;
  if ((builder->style != TREE_MERGED && !profile_info(builder->profile)->lacks_threads) ||
      sample->stack == PROFILE_NONE)
    node =
        add_child(builder, node, frame_resolver_thread(&builder->resolver, sample->thread), false);
  node = add_stack(builder, node, sample->stack);
  uint32_t state = frame_resolver_state(&builder->resolver, sample->state);
  if (state != PROFILE_NONE)
    node = add_child(builder, node, state, false);
  builder->tree->nodes[node].self[side] += profile_weight(builder->profile, sample);
}

static int add_profile(struct call_tree *tree, enum side side, enum call_tree_style style) {
  const struct profile *profile = tree->profiles[side];
  struct profile_sizes sizes = profile_sizes(profile);
  struct builder builder = {
      .tree = tree,
      .profile = profile,
      .style = style,
      .stacks = calloc(sizes.stacks + 1, sizeof *builder.stacks),
      .pending = calloc(sizes.stacks + 1, sizeof *builder.pending),
      .resolver = {&tree->frames, profile, side, style == TREE_FOLDED},
  };
  AUTO_SAMPLE_TOTALS struct sample_totals totals = {0};
  if (profile_failed(profile) || !builder.stacks || !builder.pending ||
      sample_totals_build(&totals, profile) < 0)
    builder.resolver.result = -ENOMEM;
  for (uint32_t i = 0; i < totals.count && !builder.resolver.result; i++)
    if (profile_weight(profile, &totals.rows[i]))
      add_sample(&builder, &totals.rows[i], side);
  free(builder.stacks);
  free(builder.pending);
  frame_resolver_free(&builder.resolver);
  return builder.resolver.result;
}

int call_tree_build(struct call_tree *tree, const struct profile *profile,
                    const struct profile *old, enum call_tree_style style, struct error *error) {
  tree->profiles[SIDE_NEW] = profile;
  tree->profiles[SIDE_OLD] = old;
  int result = reserve_nodes(tree, profile_sizes(profile).stacks + 64);
  if (result == 0) {
    tree->nodes[tree->node_count++] = (struct call_node){0};
    result = add_profile(tree, SIDE_NEW, style);
  }
  if (result == 0 && old)
    result = add_profile(tree, SIDE_OLD, style);
  if (result == -E2BIG)
    return ERROR(error, result,
                 "the profile is too large for the memory here, or has over %u distinct call paths "
                 "or %u frames",
                 LIMIT_CALL_TREE_NODES, LIMIT_CALL_TREE_STEPS);
  if (result < 0)
    return ERROR(error, result, "out of memory");

  for (uint32_t i = tree->node_count; i-- > 0;) {
    struct call_node *node = &tree->nodes[i];
    for (int side = 0; side < SIDE_COUNT; side++) {
      node->total[side] += node->self[side];
      if (i)
        tree->nodes[node->parent].total[side] += node->total[side];
    }
  }
  return 0;
}

static int compare_nodes(const void *left, const void *right, void *context) {
  const struct call_tree *tree = context;
  const struct call_frame *a = &tree->frames.all[tree->nodes[*(const uint32_t *)left].frame];
  const struct call_frame *b = &tree->frames.all[tree->nodes[*(const uint32_t *)right].frame];
  int order = strcmp(a->name, b->name);
  return order ? order : (int)a->kind - (int)b->kind;
}

int call_tree_sort(struct call_tree *tree) {
  AUTO_FREE uint32_t *children = calloc(tree->node_count, sizeof *children);
  if (!children)
    return -ENOMEM;
  for (uint32_t parent = 0; parent < tree->node_count; parent++) {
    uint32_t *link = &tree->nodes[parent].first_child;
    size_t count = 0;
    for (uint32_t child = *link; child; child = tree->nodes[child].next_sibling)
      children[count++] = child;
    qsort_r(children, count, sizeof *children, compare_nodes, tree);
    for (size_t i = 0; i < count; i++) {
      *link = children[i];
      link = &tree->nodes[children[i]].next_sibling;
    }
    *link = 0;
  }
  return 0;
}

double call_tree_share(const struct call_tree *tree, enum side side, uint64_t count) {
  uint64_t total = tree->nodes[0].total[side];
  return total ? (double)count / (double)total : 0;
}
