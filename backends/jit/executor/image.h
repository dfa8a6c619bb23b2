// Makes JIT code look like a shared library. The executable pages of a block are mapped from a
// sealed in-memory ELF file that has the same bytes, with their names and EH frames. A profiler
// then unwinds and names them like any other file's. A change makes a new file, so a sample is
// always read against the code of its own moment.
#pragma once

#include "backends/jit/executor/blocks.h"

void image_mark_stale(struct block *block);
// Gives every stale block a new image. One that cannot have it still runs, with no names.
void image_publish(void);
void image_release(struct block *block);
