// Breakpoints and watchpoints, from their request to their place in memory.
#pragma once

#include "backends/debug/images.h"

struct breakpoint {
  struct list link;
  uint32_t id;
  uint32_t owner; // a watcher's bit; 0 for our own, which the loader calls when modules change
  sonde_DebugBreakpointKind kind;
  char *module, *function; // both empty for one that was given by its address
  uint64_t module_address;
  struct file_identity file; // only to compare: the one that `module_address` was first placed in
  uint64_t address;          // 0 while pending
  uint32_t size;
  bool thread_only, stops_early;
  uint64_t hits;
  uint32_t searched_serial; // the images up to this one do not have it
  uint64_t search_position; // in the next
  int failure;              // why a search or a placing could not be done, or 0
};

// Looks for the pending ones in the images that are new. Returns 0 or -EAGAIN.
int breakpoints_resolve(struct debuggee *debuggee);

void breakpoint_remove(struct debuggee *debuggee, struct breakpoint *breakpoint);
void breakpoints_remove_all(struct debuggee *debuggee);
// Those given by name become pending again, and the others are removed.
void breakpoints_forget_image(struct debuggee *debuggee, const struct image *image);
void breakpoints_forget_program(struct debuggee *debuggee);

bool breakpoints_has(const struct debuggee *debuggee, uint32_t owner, uint64_t address);
// Takes a site for a breakpoint or a step. -EAGAIN: repeat after the mappings have been read.
int breakpoints_take_site(struct debuggee *debuggee, uint64_t address, bool anywhere,
                          struct error *error);

int breakpoints_add_task(struct task *task, struct error *error);
int breakpoints_remove_task(struct task *task, struct error *error);
int breakpoints_list_task(struct task *task, struct error *error);
