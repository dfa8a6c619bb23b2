// gzip streams in memory.
#pragma once

#include "base/buffer.h"

bool gzip_is_compressed(const struct buffer *data);
// A failure marks `out` as failed.
void gzip_compress(const struct buffer *data, struct buffer *out);
// Returns 0, -ENODATA if cut short, -EBADMSG if damaged, -EFBIG past `limit`, or -ENOMEM.
int gzip_expand(const struct buffer *data, struct buffer *out, size_t limit);
