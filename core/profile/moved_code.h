// Code that changes its place without a record that says so. A helper looks for it in /proc.
#pragma once

#include "profile/address_space.h"

// Looks at the regions in doubt, and gives those that hold a copy of a file's code back to that
// file. Returns 0 if that is done, -EINPROGRESS or -ETIMEDOUT. Not during a walk.
int moved_code_find_copies(struct address_space *space, const struct fs_view *view);

// For a source that has no records of munmap and mremap. Begins a search if the process's code may
// have moved by the time of a sample, which must then wait until that has ended.
void moved_code_watch(struct address_space **space, const struct fs_view *view, uint64_t time_ns);
bool moved_code_is_being_sought(const struct address_space *space);
