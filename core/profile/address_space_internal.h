// What address_space.c shares with moved_code.c.
#pragma once

#include "profile/address_space.h"
#include <errno.h>

// Code that has left its place, and so may have been moved. Anonymous code has inode 0.
struct departure {
  uint64_t inode, file_start, size, serial;
};

struct departures {
  struct departure latest[8];
  size_t count; // of all
};

struct address_space {
  unsigned references;
  struct region *regions; // sorted, and disjoint
  size_t count, capacity;
  struct reload *reload; // what lies beneath the regions, until the space is settled
  uint64_t fingerprint;
  uint32_t unread_pid;
  struct helper_call copies_call, moves_call;
  struct code_watch {
    uint32_t pid;     // that it is about, and 0 once a mapping has been added
    uint64_t kib;     // the kernel's count of that one's code
    uint64_t seen_ns; // when that was read
    uint64_t paid_ns; // when the readings so far will have been within their share of CPU
    struct departures departures; // since /proc was last read
    uint32_t new_pid;             // whose first look has been put off
    uint64_t new_ns;              // since then
  } watch;
};

// Makes the space this process's alone.
int address_space_make_writable(struct address_space **space);
// Takes the region's reference, which is NULL for a file that could not be kept.
int address_space_place(struct address_space *space, struct region region);

struct region region_of(const struct fs_view *view, const struct proc_mapping *mapping);
// Whether they have the same bytes of the same file wherever they overlap, or are both anonymous.
bool region_matches(const struct region *region, const struct proc_mapping *mapping);
void departures_add(struct departures *departures, const struct region *region);

static inline bool is_worth_repeating(int result) {
  return result == -ETIMEDOUT || result == -ENOBUFS;
}

// Those that overlap a range.
#define REGION_FOR_EACH(each, space, first, past)                                                  \
  for (struct region * (each) = address_space_next(space, first);                                  \
       (each) && (each)->unwind.start < (past);                                                    \
       (each) = address_space_next(space, (each)->unwind.end))
