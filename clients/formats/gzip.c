#include "formats/gzip.h"

#include <errno.h>
#include <zlib.h>

enum {
  GZIP_WINDOW_BITS = MAX_WBITS + 16, // zlib's way to ask for gzip's header
  CHUNK_BYTES = 64 * KIB,
};

static bool has_magic(const uint8_t *data, size_t size) {
  return size >= 2 && data[0] == 0x1f && data[1] == 0x8b;
}

bool gzip_is_compressed(const struct buffer *data) {
  return has_magic(data->data, data->size);
}

// Runs one step of zlib into fresh room at the end of `out`.
static int pump(z_stream *stream, int (*step)(z_stream *, int), int flush, struct buffer *out) {
  stream->next_out = buffer_reserve(out, CHUNK_BYTES);
  if (!stream->next_out)
    return Z_MEM_ERROR;
  stream->avail_out = CHUNK_BYTES;
  int status = step(stream, flush);
  out->size += CHUNK_BYTES - stream->avail_out;
  return status;
}

void gzip_compress(const struct buffer *data, struct buffer *out) {
  z_stream stream = {.next_in = data->data, .avail_in = (uInt)data->size};
  int status =
      deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW_BITS, 8, Z_DEFAULT_STRATEGY);
  while (status == Z_OK)
    status = pump(&stream, deflate, Z_FINISH, out);
  deflateEnd(&stream);
  out->failed |= status != Z_STREAM_END || data->failed;
}

int gzip_expand(const struct buffer *data, struct buffer *out, size_t limit) {
  z_stream stream = {.next_in = data->data, .avail_in = (uInt)data->size};
  int status = inflateInit2(&stream, GZIP_WINDOW_BITS);
  while (status == Z_OK && out->size <= limit) {
    status = pump(&stream, inflate, Z_NO_FLUSH, out);
    if (status == Z_STREAM_END && has_magic(stream.next_in, stream.avail_in))
      status = inflateReset(&stream);
  }
  inflateEnd(&stream);
  if (out->size > limit)
    return -EFBIG;
  if (status == Z_STREAM_END)
    return 0;
  return status == Z_MEM_ERROR ? -ENOMEM : status == Z_BUF_ERROR ? -ENODATA : -EBADMSG;
}
