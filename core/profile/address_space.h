// The executable mappings of a process. A forked child shares its parent's until either changes.
#pragma once

#include "modules/module.h"

struct region {
  struct unwind_region unwind; // complete once `is_prepared`
  struct module *module;       // NULL for anonymous code
  uint64_t offset;
  bool is_anonymous, is_prepared;
};

// NULL is the empty space.
struct address_space;

struct address_space *address_space_ref(struct address_space *space);
void address_space_unref(struct address_space *space);

// Adds a mapping over whatever it overlaps. If it cannot be kept (-ENOMEM, -ENOSPC), its range is
// left unmapped, so that nothing there takes the name of what it replaced.
int address_space_map(struct address_space **space, const struct viewpoint *viewpoint,
                      const struct proc_mapping *mapping);

// Valid until the space changes.
struct region *address_space_find(struct address_space *space, uint64_t address);
