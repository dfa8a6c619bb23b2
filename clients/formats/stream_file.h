// An output that is written piece by piece and may be larger than memory. A file appears whole or
// not at all; standard output, a pipe or a device gets each piece as it comes.
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct stream_file {
  struct buffer pending; // append here, and call stream_file_drain now and then
  const char *path;
  int fd;
  bool is_live; // someone may be reading already
  int failure;  // of the first write that failed; nothing is written after it
  uint64_t written;
  struct output_file *output;
};

// Proves now that `path`, which must outlive the file, can be written. "-" is standard output.
// The file needs stream_file_close either way.
int stream_file_open(struct stream_file *file, const char *path, struct error *error);
// A nameless file, on the same disk as `near` if that can be. It cannot be committed.
int stream_file_open_scratch(struct stream_file *file, const char *near, struct error *error);
// Discards what was not committed. Accepts a zeroed file.
void stream_file_close(struct stream_file *file);

// Writes all that is pending. Returns `failure`, which is -EPIPE once the reader has gone.
int stream_file_flush(struct stream_file *file);

// Writes what is pending if that is worth a system call.
static inline int stream_file_drain(struct stream_file *file) {
  return file->pending.size >= 64 * KIB || file->pending.failed ? stream_file_flush(file)
                                                                : file->failure;
}

typedef int stream_file_reader(void *context, const uint8_t *data, size_t size);
// Hands over what has been written to a scratch file from `start` on, in pieces, until `take`
// fails.
int stream_file_replay(const struct stream_file *file, uint64_t start, stream_file_reader *take,
                       void *context);
// Appends the same to `file`. Returns `failure`.
int stream_file_append_scratch(struct stream_file *file, const struct stream_file *scratch,
                               uint64_t start);

// Puts the file in place, or explains any earlier failure.
int stream_file_commit(struct stream_file *file, struct error *error);
