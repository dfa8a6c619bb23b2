// Opens files as a target sees them: in its mount namespace and below its root, even once they
// are deleted or replaced. Paths are the target's to choose, so nothing but a regular file is
// ever opened for reading, and a mapped file only if it is the very one that was mapped.
#pragma once

#include "process/procfs.h"

// Threads whose view of the file system may serve, best first; 0 for none. A process that lived
// for a millisecond is gone, but its parent usually shares its view.
struct viewpoint {
  uint32_t ids[4];
};

// Each returns a descriptor or a negative errno.
int locate_mapped_file(const struct viewpoint *viewpoint, const struct proc_mapping *mapping);
// An O_PATH descriptor for the target's root folder; the agent's own if the target is gone.
int locate_root(const struct viewpoint *viewpoint);
// An O_PATH descriptor for a folder. Links cannot lead out of `root_fd`.
int locate_folder(int root_fd, const char *path);
int locate_file(int root_fd, const char *path, bool follow_links);
// A copy of the agent's own vDSO, which every 64-bit process shares.
int locate_vdso(void);
