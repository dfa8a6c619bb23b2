// Some processes and their descendants, found in /proc a step at a time. A listing can be repeated,
// and then shows the tree as it has become. A process stays in it after its parent has exited.
#pragma once

#include "process/target.h"

enum listing_step {
  LISTING_FOUND,
  LISTING_WORKING, // nothing yet; the caller may give way before it asks again
  LISTING_END,     // the next call begins a new listing
};

struct process_tree;

// Both give NULL when out of memory. The agent is nobody's descendant.
struct process_tree *process_tree_new(bool has_descendants);
// The processes of a target whose search is over.
struct process_tree *process_tree_of(const struct target *target);
void process_tree_free(struct process_tree *tree);

// Adds a root. Returns 0 or -ENOMEM.
int process_tree_add(struct process_tree *tree, uint32_t pid);
// Ancestors come first.
enum listing_step process_tree_next(struct process_tree *tree, uint32_t *pid);
