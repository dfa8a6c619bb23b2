// The threads of a target, listed from /proc a few at a time, for captures that the kernel does
// not tell of each one. A listing can be repeated, and then shows the target as it has become.
#pragma once

#include "process/process_tree.h"

struct thread_list;

// Borrows the target, whose search must be over. NULL when out of memory.
struct thread_list *thread_list_new(const struct target *target);
void thread_list_free(struct thread_list *list);

// `*pid` is 0 where the target gives only threads: a cgroup, or a list of tids.
enum listing_step thread_list_next(struct thread_list *list, uint32_t *pid, uint32_t *tid);
