#include "unwind/inflater.h"

#include "base/file.h"
#include <errno.h>
#include <sys/mman.h>
#include <zlib.h>
#include <zstd.h>

enum {
  CHUNK_BYTES = 8 * KIB
};

struct inflater {
  struct debug_section section;
  struct fd_source output;
  uint64_t read_bytes, written_bytes;
  z_stream zlib;
  ZSTD_DCtx *zstd; // NULL for zlib
};

struct inflater *inflater_new(const struct debug_section *section) {
  struct inflater *inflater =
      section->size <= LIMIT_UNWIND_INFLATED_BYTES ? calloc(1, sizeof *inflater) : NULL;
  if (!inflater)
    return NULL;
  inflater->section = *section;
  inflater->output = fd_source_make(memfd_create("debug_frame", MFD_CLOEXEC));
  if (section->compression == SECTION_ZSTD && (inflater->zstd = ZSTD_createDCtx()))
    ZSTD_DCtx_setParameter(inflater->zstd, ZSTD_d_windowLogMax,
                           __builtin_ctzll(LIMIT_UNWIND_INFLATED_BYTES));
  if (inflater->output.fd >= 0 && (inflater->zstd || inflateInit(&inflater->zlib) == Z_OK))
    return inflater;
  inflater_free(inflater);
  return NULL;
}

static void end_streams(struct inflater *inflater) {
  inflateEnd(&inflater->zlib);
  ZSTD_freeDCtx(inflater->zstd);
  inflater->zstd = NULL;
}

void inflater_free(struct inflater *inflater) {
  if (!inflater)
    return;
  end_streams(inflater);
  fd_close(&inflater->output.fd);
  free(inflater);
}

// Returns 1 at the end of a stream, 0 before it, or -EBADMSG.
static int decompress(struct inflater *inflater, ZSTD_inBuffer *in, ZSTD_outBuffer *out) {
  if (inflater->zstd) {
    size_t hint = ZSTD_decompressStream(inflater->zstd, out, in);
    return ZSTD_isError(hint) || (!in->pos && !out->pos) ? -EBADMSG : hint == 0;
  }
  z_stream *stream = &inflater->zlib;
  stream->next_in = (Bytef *)in->src;
  stream->avail_in = (uInt)in->size;
  stream->next_out = out->dst;
  stream->avail_out = (uInt)out->size;
  int status = inflate(stream, Z_NO_FLUSH);
  in->pos = in->size - stream->avail_in;
  out->pos = out->size - stream->avail_out;
  stream->next_in = stream->next_out = NULL;
  return status == Z_OK || status == Z_STREAM_END ? status == Z_STREAM_END : -EBADMSG;
}

// Returns 1 at the end of the section, 0 before it, or a negative errno.
static int inflate_chunk(struct inflater *inflater) {
  const struct debug_section *section = &inflater->section;
  uint8_t input[CHUNK_BYTES], output[CHUNK_BYTES];
  ZSTD_inBuffer in = {input, MIN(sizeof input, section->stored.size - inflater->read_bytes)};
  ZSTD_outBuffer out = {output, sizeof output};
  int result = file_range_read(&section->stored, inflater->read_bytes, input, in.size);
  int status = result < 0 ? result : decompress(inflater, &in, &out);
  inflater->read_bytes += in.pos;
  inflater->written_bytes += out.pos;
  if (status < 0 || inflater->written_bytes > section->size)
    return status < 0 ? status : -EBADMSG;
  result = file_write_all(inflater->output.fd, output, out.pos);
  // A linker may write several zstd frames.
  bool is_done = status && (!inflater->zstd || inflater->read_bytes == section->stored.size);
  return result < 0 ? result : is_done;
}

int inflater_advance(struct inflater *inflater, struct file_range *contents) {
  int result = 0;
  for (size_t done = 0; done < LIMIT_UNWIND_INDEX_SLICE_BYTES && result == 0; done += CHUNK_BYTES)
    result = inflate_chunk(inflater);
  if (result <= 0)
    return result < 0 ? result : -EAGAIN;
  if (inflater->written_bytes != inflater->section.size)
    return -EBADMSG;
  end_streams(inflater);
  *contents = (struct file_range){&inflater->output.source, 0, inflater->written_bytes};
  return 0;
}
