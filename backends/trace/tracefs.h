// The backend's system calls on tracefs.
//
// Nearly any open, write or last close there can wait for a lock that others hold through an RCU
// grace period. So, apart from tracefs_open and tracefs_read_pages, these are for the helper.
//
// An instance is named sonde-ID. From before it is made until it is removed, its owner holds a lock
// on byte ID of the instances folder. Every mount of tracefs shares that folder's inode, so any
// agent, in any namespace, can tell an abandoned instance from a live one.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include <sys/types.h>

// The root folder: of the usual mount, or else of a mount that nobody else sees.
int tracefs_open(struct error *error);
// Removes the instances whose owners are gone. Blocks only if there are any.
void tracefs_sweep(int root);

struct instance {
  int fd;      // its folder
  int lock_fd; // the instances folder
  char name[32];
};

#define INSTANCE_NONE ((struct instance){-1, -1})

int instance_create(int root, struct instance *instance, struct error *error);
// Every file in it must have been closed. Accepts INSTANCE_NONE.
int instance_remove(struct instance *instance, struct error *error);

// Paths are below `folder`. These return a negative errno on failure.
int tracefs_open_file(int folder, int flags, const char *path_format, ...) PRINTF_LIKE(3);
int tracefs_write(int folder, const char *text, const char *path_format, ...) PRINTF_LIKE(3);
// Replaces the contents of `out`.
int tracefs_read(int folder, struct buffer *out, const char *path_format, ...) PRINTF_LIKE(3);

// Reads up to `count` pages without waiting. Returns how many, or a negative errno.
ssize_t tracefs_read_pages(int fd, uint8_t *pages, size_t page_bytes, size_t count);

// tracefs knows only the ids of the first pid namespace.
bool tracefs_shares_our_pids(void);
