// The events of a whole CPU end when it goes offline, as all but the first do in a suspend. This
// tells which CPUs are online, and notices one that has gone and come back between two looks.
#pragma once

#include "process/procfs.h"

// Zeroed is new.
struct cpu_watch {
  struct cpu_list online; // at the last look
  uint64_t stamp, newest_inode;
};

// Leaves out, this once, a CPU that has been offline since the last look.
int cpu_watch_look(struct cpu_watch *watch, struct cpu_list *online);
