// Whole reads and writes with plain, blocking system calls.
#pragma once

#include "base/buffer.h"
#include <sys/types.h>

// Reads the start of a small file, such as one in /proc, as a C string. Returns its length or a
// negative errno.
ssize_t file_read_text(char *out, size_t out_size, const char *path_format, ...) PRINTF_LIKE(3);

// Appends everything up to the end of `fd`. Returns 0, -EFBIG past `limit`, or a negative errno.
int file_read_all(int fd, struct buffer *out, size_t limit);

// Returns 0, -ENODATA if the file ends first, or a negative errno.
int file_read_at(int fd, void *out, size_t size, uint64_t offset);

int file_write_all(int fd, const void *data, size_t size);

// An O_PATH descriptor, if the kernel can follow the path without asking a file system, which it
// can from Linux 5.12. Otherwise a negative errno.
int file_open_cached(const char *path);

// What tells this run of this machine's kernel from every other; "" if unknown.
const char *boot_id(void);
