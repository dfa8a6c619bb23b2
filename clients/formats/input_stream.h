// The bytes of an input, through a window, and inflated if they are gzipped. A reader that takes
// them piece by piece needs no memory for the whole.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include <zlib.h>

struct input_stream {
  struct buffer window; // the reader consumes from it
  bool has_ended;       // the window holds all that is left
  uint64_t file_size;   // before inflation; of a pipe, so far

  int fd;
  off_t start;        // of a regular file; otherwise -1
  struct buffer kept; // what a pipe has given, for a rewind
  size_t replayed;
  bool forgoes_rewind, is_gzipped, is_between_members;
  struct buffer packed;
  z_stream inflater;
  uint64_t inflated_size;
};

// The stream borrows `fd`, or takes over `data`. It must be closed whatever the result.
int input_stream_open(struct input_stream *stream, int fd, struct error *error);
int input_stream_open_memory(struct input_stream *stream, struct buffer *data, struct error *error);
void input_stream_close(struct input_stream *stream);

// Reads until the window has at least `size` bytes, or the stream has ended.
int input_stream_fill(struct input_stream *stream, size_t size, struct error *error);
// Reads all the rest into the window, if there is memory for that.
int input_stream_fill_all(struct input_stream *stream, struct error *error);
// Starts again.
int input_stream_rewind(struct input_stream *stream, struct error *error);
// For a reader that will not rewind.
void input_stream_forgo_rewind(struct input_stream *stream);

bool input_stream_starts_with(const struct input_stream *stream, const char *prefix);
