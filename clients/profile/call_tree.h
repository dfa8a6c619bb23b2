// Profiles as people read them: call paths merged by name, with inlined frames expanded. A tree
// holds one profile, or two side by side for a comparison.
#pragma once

#include "base/error.h"
#include "profile/call_frames.h"

// Node 0 is the root, and has no frame. So 0 also stands for "no child" and "no sibling".
struct call_node {
  uint32_t parent; // always lower than the node's own index
  uint32_t frame;
  uint32_t first_child, next_sibling;
  uint64_t self[SIDE_COUNT], total[SIDE_COUNT]; // weights
  uint32_t depth;
  bool is_inlined; // everywhere that this path was seen
};

struct call_tree {
  const struct profile *profiles[SIDE_COUNT];
  struct call_frames frames;
  struct call_node *nodes;
  uint32_t node_count;

  size_t node_capacity;
  uint32_t *slots;
  size_t slot_count;
};

enum call_tree_style {
  TREE_MERGED,    // a thread is named only for a sample that has no stack
  TREE_BY_THREAD, // each path starts with its thread's name
  TREE_FOLDED,    // by thread, with each frame spelled, and told apart, as in a folded file
};

// `old` is NULL for a single profile. The profiles must outlive the tree, which starts zeroed and
// must be freed after a failure too.
int call_tree_build(struct call_tree *tree, const struct profile *profile,
                    const struct profile *old, enum call_tree_style style, struct error *error);
void call_tree_free(struct call_tree *tree);

// Orders every node's children by name. Returns 0 or -ENOMEM.
int call_tree_sort(struct call_tree *tree);

// `count` as a part of that side's total, from 0 to 1.
double call_tree_share(const struct call_tree *tree, enum side side, uint64_t count);
