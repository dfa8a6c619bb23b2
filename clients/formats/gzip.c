#include "formats/gzip.h"

#include <libdeflate.h>

bool gzip_is_compressed(const struct buffer *data) {
  return data->size >= GZIP_MAGIC_BYTES && data->data[0] == 0x1f && data->data[1] == 0x8b;
}

void gzip_compress(const struct buffer *data, struct buffer *out) {
  struct libdeflate_compressor *compressor = libdeflate_alloc_compressor(1);
  size_t most = libdeflate_gzip_compress_bound(compressor, data->size);
  uint8_t *room = compressor && !data->failed ? buffer_reserve(out, most) : NULL;
  if (room)
    out->size += libdeflate_gzip_compress(compressor, data->data, data->size, room, most);
  out->failed |= !room;
  libdeflate_free_compressor(compressor);
}
