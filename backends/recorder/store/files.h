// Folders and files, as every part of the state folder makes them.
#pragma once

#include "base/macros.h"

// What a file takes up on a disk.
static inline uint64_t disk_bytes(uint64_t size) {
  return (size + 4 * KIB - 1) / (4 * KIB) * (4 * KIB);
}

// Calls `visit` with the name of each entry.
void files_list(int fd, void (*visit)(void *context, const char *name), void *context);
// Returns a descriptor, or a negative errno. Only the agent's user may enter a new folder.
int files_enter(int parent_fd, const char *name);
// Whether `name` still leads to what `fd` has open.
bool files_is_at(int fd, int parent_fd, const char *name);
// Whether there is such a file, with at least this many bytes.
bool files_has(int parent_fd, const char *name, uint64_t size);

// A file is written under a temporary name, and appears whole or not at all.
int files_begin(int fd);
// `result` is that of the writing. Closes `file_fd`.
int files_end(int fd, int file_fd, const char *name, int result);
