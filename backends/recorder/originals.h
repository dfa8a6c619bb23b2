// All that a recorder does with a target's own files, which helpers do for it. Neither the agent
// nor the store ever opens one, so a file system that is stuck holds up only its own snapshots.
#pragma once

#include "modules/module.h"

struct original_copy {
  sonde_Module description;
  bool is_debug_file;
  bool is_wanted_as_file; // and not as bytes
  uint64_t offset;        // for a perf map that is kept up to there
  uint64_t most_bytes;
};

// Answers with the blocks of the module's snapshot, as bytes or as a descriptor for a file in
// memory. With no `file`, the module's is looked for at its path. Fails with -EFBIG, or -ESTALE if
// the file has changed.
int original_copy_start(struct helper_call *call, const struct original_copy *copy,
                        const struct module_file *file, helper_handler *handler);

// Looks for the module's file at its path, and for its debug file. The result says which of them
// the answer has descriptors for, in this order. `snapshot_fd`, which may be -1, is copied.
enum {
  ORIGINAL_FILE = 1 << 0,
  ORIGINAL_DEBUG_FILE = 1 << 1,
};
int original_find_start(struct helper_call *call, const sonde_Module *description, int snapshot_fd,
                        helper_handler *handler);
