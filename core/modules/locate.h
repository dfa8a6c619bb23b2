// Opens files as a target sees them: in its mount namespace and below its root, even once they
// are deleted or replaced. Paths are the target's to choose, so nothing but a regular file is
// ever opened for reading, and a mapped file only if it is the very one that was mapped.
//
// All of this can wait for a file system, and is for a helper, unless it says otherwise.
#pragma once

#include "process/procfs.h"

// A file system view: the threads through which files may be opened, best first; 0 for none. They
// are a thread, its process if that has another id, and two ancestors: a process that lived for a
// millisecond is gone, but its parent usually shares its view.
struct fs_view {
  uint32_t ids[4];
};

static inline uint32_t fs_view_pid(const struct fs_view *view) {
  return view->ids[1] ? view->ids[1] : view->ids[0];
}

// Each returns a descriptor or a negative errno.

// `pin_fd` is -1, or an O_PATH descriptor for what the mapping's path led to in the agent.
int locate_mapped_file(const struct fs_view *view, const struct proc_mapping *mapping, int pin_fd);
// An O_PATH descriptor for the target's root folder; the agent's own if the target is gone.
int locate_root(const struct fs_view *view);
// An O_PATH descriptor for a folder. Links cannot lead out of `root_fd`.
int locate_folder(int root_fd, const char *path);
int locate_file(int root_fd, const char *path, bool follow_links);
// The loop may call this: a copy of the agent's own vDSO, which every 64-bit process shares.
int locate_vdso(void);

// Opens for reading the regular file that `fd` stands for.
int locate_reopen(int fd);
// The descriptor that the agent may hold for an open file: a copy if the file is in memory or on a
// local disk, and otherwise one with O_PATH. On FUSE even a close waits for an answer, so one such
// file would hang the agent's exit, and each of its children before their exec.
int locate_for_loop(int fd);
