// The memory of a debugged process, and the addresses in it where a trap replaces the code.
//
// Traps are in memory only while the sites are armed, which is only while some thread runs. So
// whatever happens to the tracer, a process that is wholly stopped has its own code.
#pragma once

#include "backends/debug/site_table.h"

// Closed while `table` is NULL, as when zeroed.
struct sites {
  struct site_table *table;
  uint32_t pid;
  int memory_fd, watchdog_fd;
  bool is_armed, can_trap;
};

// `tid` is any live thread of the process.
int sites_open(struct sites *sites, uint32_t pid, uint32_t tid);
// Restores the code.
void sites_close(struct sites *sites);
// Starts the watchdog, if it is not running yet.
int sites_guard(struct sites *sites);

// Returns 0, -EFAULT for memory that cannot be changed, -EINVAL where no instruction can begin,
// -ENOEXEC for a process of another instruction set, -ENOSPC, or why there is no watchdog.
int sites_acquire(struct sites *sites, uint64_t address);
void sites_release(struct sites *sites, uint64_t address);
// NULL unless it has users.
struct site *sites_find(const struct sites *sites, uint64_t address);

void sites_arm(struct sites *sites);
void sites_disarm(struct sites *sites);
// Takes out the traps in [start, end) until the next sites_arm.
void sites_lift(struct sites *sites, uint64_t start, uint64_t end);
// Forgets the sites with no users. No thread may be in the middle of a fork.
void sites_collect(struct sites *sites);

// These see and change the program's own bytes, and return how many they moved.
size_t sites_read(const struct sites *sites, uint64_t address, void *out, size_t size);
size_t sites_write(struct sites *sites, uint64_t address, uint8_t *data, size_t size);
