// Compares a file with what a process has loaded. These read both, and so are for a helper.
#pragma once

#include "modules/identity.h"
#include "modules/locate.h"

// Whether the file, which has changed since `since_unix_ns` or may have, is still the one that was
// mapped. `is_time_known` says that this is the mapping's own time, and not only a bound on it.
bool loaded_matches_file(const struct fs_view *view, const struct proc_mapping *mapping, int fd,
                         const struct file_identity *identity, uint64_t since_unix_ns,
                         bool is_time_known);

// A program that wants its code on huge pages copies it to other memory at the same address. If
// `copy` holds such code of the file that `anchor` maps another part of, this sets `original` to
// the mapping that it replaced.
bool loaded_find_moved_code(const struct fs_view *view, const struct proc_mapping *copy,
                            const struct proc_mapping *anchor, struct proc_mapping *original);
