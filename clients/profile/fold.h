// Makes a table of samples smaller without changing its sums. The heaviest call paths stay whole.
// Any other stack keeps the part that it shares with them, then a marker, then its innermost frame.
#pragma once

#include "profile/sample_table.h"

// The frame that stands for the rest of such a stack, and the thread that the rarest threads
// become.
#define PROFILE_RARE_NAME "[rare stacks]"
#define PROFILE_RARE_THREAD_NAME "[rare threads]"

struct fold_markers {
  uint32_t location, thread;
};

// Whether it has passed the bound of memory_limit.h.
bool sample_table_is_full(const struct sample_table *table);

// Folds it to half of its stacks or rows, whichever are more, and renumbers the stacks. Returns 0,
// or -ENOMEM with the sums still right.
int sample_table_fold(struct sample_table *table, struct fold_markers markers);
