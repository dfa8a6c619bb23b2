// Small helpers that every file may use.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member)                                                        \
  ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define UNUSED __attribute__((unused))

#define KIB 1024U
#define MIB (1024U * 1024U)

static inline void free_indirect(void *pointer) {
  free(*(void **)pointer);
}

// Closes a descriptor if it is open, and marks it closed.
static inline void fd_close(int *fd) {
  if (*fd >= 0)
    close(*fd);
  *fd = -1;
}

// Moves a descriptor out of a variable that would otherwise close it.
static inline int fd_take(int *fd) {
  int taken = *fd;
  *fd = -1;
  return taken;
}

#define CLEANUP(function) __attribute__((cleanup(function), unused))
#define AUTO_FREE CLEANUP(free_indirect)
#define AUTO_CLOSE CLEANUP(fd_close)
