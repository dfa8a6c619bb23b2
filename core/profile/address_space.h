// The executable mappings of a process. A forked child shares its parent's until either changes,
// and so does a sample that has to wait.
//
// Those of a process that was there before are read by a helper. Changes can be added meanwhile,
// and end up on top of what it finds.
#pragma once

#include "modules/module.h"

struct region {
  struct unwind_region unwind; // complete once `is_prepared`
  struct module *module;       // NULL for anonymous code
  uint64_t offset;
  uint64_t from_ns; // an earlier sample may have met other code here
  uint64_t gone_ns; // when it was found to be unmapped, or 0
  bool is_anonymous, is_prepared;
  // It replaced a file's code, and may hold a copy of that: see moved_code_find_copies.
  bool is_in_doubt;
  uint8_t doubts_left;
  bool was_moved, is_confirmed;       // for moved_code.c
  uint64_t replaced_ns;               // when it took the place of another file's code, or 0
  uint64_t device, inode, file_start; // as mapped; the last is where offset 0 would be
  uint64_t serial;                    // greater for a file that was mapped later
};

// What /proc shows now says little of the time of a sample that is yet to be walked. So a reload
// vouches for these mappings at earlier times, and for the others only from then on.
enum reload_trust {
  TRUST_UNCHANGED,  // as they were known; after records were lost
  TRUST_UNOPPOSED,  // also where no other code was known
  TRUST_EVERYTHING, // for a process that is new to the agent, or stopped
};

// NULL is the empty space.
struct address_space;

struct address_space *address_space_ref(struct address_space *space);
void address_space_unref(struct address_space *space);

// Adds a mapping over whatever it overlaps. If it cannot be kept (-ENOMEM, -ENOSPC), its range is
// left unmapped, so that nothing there takes the name of what it replaced.
int address_space_map(struct address_space **space, const struct fs_view *view,
                      const struct proc_mapping *mapping);

// Replaces the space with what /proc shows of the process of `view`. If that is gone the space is
// kept, unless records were lost.
void address_space_reload(struct address_space **space, const struct fs_view *view,
                          enum reload_trust trust);
// The process has exec'd, so /proc no longer tells of this space.
void address_space_end_reload(struct address_space *space, uint32_t pid);
// Completes a reload. Returns 0, -EAGAIN to be repeated in a later turn, -EINPROGRESS, or
// -ETIMEDOUT while the process is stuck. Adds the mappings that could not be kept to `*dropped`.
int address_space_settle(struct address_space *space, uint64_t *dropped);
// The process from which the last reload is trying, or has failed, to read; otherwise 0.
uint32_t address_space_unread_pid(const struct address_space *space);
// The sum of proc_mapping_fingerprint over what the last reload found.
uint64_t address_space_fingerprint(const struct address_space *space);

// Valid until the space changes.
struct region *address_space_find(struct address_space *space, uint64_t address);
// The first that ends after `address`, or NULL.
struct region *address_space_next(struct address_space *space, uint64_t address);
// The first prepared region of a module, or NULL.
const struct region *address_space_find_module(const struct address_space *space,
                                               const struct module *module);
// Whether the code there has changed so recently that it may well have changed again.
bool region_is_unsteady(const struct region *region);
