// The addresses in a debugged process where a trap replaces the code.
#pragma once

#include "backends/debug/cpu.h"

// Limit: addresses of breakpoints, of steps and of removed ones. Past it: refused.
#define LIMIT_DEBUG_SITES 2048U

struct site {
  uint64_t address;
  uint32_t users; // 0 for one that is kept only because a child may have inherited its trap
  cpu_code original;
  bool is_inserted;
};

// Shared with the watchdog.
struct site_table {
  uint32_t count;
  bool has_watchpoints;
  struct site sites[LIMIT_DEBUG_SITES];
};

void site_insert(struct site *site, int memory_fd);
void site_lift(struct site *site, int memory_fd);
// Whether the code can be written, which it finds out by writing what is there.
bool site_is_writable(const struct site *site, int memory_fd);
// Takes the traps out of the process, or out of a copy of it.
void site_table_restore(const struct site_table *table, int memory_fd);

#define SITES_FOR_EACH(site, table)                                                                \
  for (__typeof__ (&(table)->sites[0])(site) = (table)->sites;                                     \
       (site) < (table)->sites + (table)->count; (site)++)
