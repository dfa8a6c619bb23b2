// The mappings of a process, from /proc/PID/maps. Reading them waits for the process's memory lock,
// so the agent does it in a helper.
#pragma once

#include "base/buffer.h"

struct proc_mapping {
  uint64_t start, end, offset;
  uint64_t device, inode;
  uint64_t generation; // of the inode; 0 if unknown
  uint64_t time_ns;    // when it was made, on the agent's CLOCK_MONOTONIC; 0 if unknown
  bool executable;
  const char *path; // "" for anonymous memory
  bool is_shared;
  uint64_t process_start_unix_ns; // for one whose time is unknown; may be 0
};

// Zeroed is empty.
struct maps {
  struct buffer text;
  size_t position;
};

// Reads them all. `id` is any thread of the process, but one that has exited shows none.
int maps_open(struct maps *maps, uint32_t id);
void maps_close(struct maps *maps);
// In order of address. A path lasts until maps_close. To go through them again, zero `position`.
bool maps_next(struct maps *maps, struct proc_mapping *mapping);

#define AUTO_MAPS CLEANUP(maps_close)

// Parses one line, to which the path then points.
bool proc_mapping_parse(char *line, struct proc_mapping *mapping);

// A hash of a mapping of a file's code, and 0 for any other. The sum over a process tells whether
// its code has changed.
uint64_t proc_mapping_fingerprint(const struct proc_mapping *mapping);
// That sum, as quickly as the kernel allows.
int maps_fingerprint(uint32_t id, uint64_t *fingerprint);
