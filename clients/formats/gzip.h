// gzip streams in memory.
#pragma once

#include "base/buffer.h"

enum {
  GZIP_MAGIC_BYTES = 2,
  GZIP_WINDOW_BITS = 15 + 16, // zlib's way to ask for gzip's header
};

bool gzip_is_compressed(const struct buffer *data);
// A failure marks `out` as failed.
void gzip_compress(const struct buffer *data, struct buffer *out);
