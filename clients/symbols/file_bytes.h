// The bytes of a file that is on this machine, behind the agent, or in memory. They are always
// copied and never mapped, so a file that shrinks gives an error and no SIGBUS.
#pragma once

#include "symbols/module_names.h"
#include <sys/stat.h>

struct file_bytes;

// Each returns NULL if there is no such regular file, or no memory.
struct file_bytes *file_bytes_from_path(const char *path);
// Borrows `fd` until file_bytes_settle.
struct file_bytes *file_bytes_from_fd(int fd);
struct file_bytes *file_bytes_from_remote(const struct remote_file *remote);
// For when something has happened to a local file: the agent, which holds it, can tell a touch or a
// rename from a rewrite. Accepts NULL.
void file_bytes_set_fallback(struct file_bytes *file, const struct remote_file *remote);
// Takes over `memory`, which came from malloc, even on failure.
struct file_bytes *file_bytes_from_memory(void *memory, size_t size);
void file_bytes_free(struct file_bytes *file);

uint64_t file_bytes_size(const struct file_bytes *file);
bool file_bytes_is_remote(const struct file_bytes *file);
// Where a local file was found, or NULL.
const char *file_bytes_path(const struct file_bytes *file);
// The status of a local file when it was opened; NULL for any other kind.
const struct stat *file_bytes_status(const struct file_bytes *file);

// Returns 0, -EBADMSG for a range outside the file, -ESTALE if the file has changed since it was
// opened, or another negative errno.
int file_bytes_read(struct file_bytes *file, uint64_t offset, void *out, size_t size);

// Ends the first burst of reads: drops the read-ahead, and the descriptor too unless more reads
// are expected and there is room to hold it. Later reads still work while the file can be found.
void file_bytes_settle(struct file_bytes *file, bool expect_reads);
