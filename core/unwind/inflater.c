#include "unwind/inflater.h"

#include "base/file.h"
#include <elf.h>
#include <errno.h>
#include <sys/mman.h>
#include <zlib.h>

enum {
  CHUNK_BYTES = 8 * KIB
};

struct inflater {
  struct file_range input, output;
  z_stream stream;
};

// Returns the inflated size, or 0, and moves `input` past the header.
static uint64_t read_header(struct file_range *input, bool is_elf_form) {
  uint8_t bytes[sizeof(Elf64_Chdr)];
  size_t size = is_elf_form ? sizeof bytes : 12;
  if (input->size < size || file_read_at(input->fd, bytes, size, input->offset) < 0)
    return 0;
  input->offset += size;
  input->size -= size;
  struct cursor header = cursor_make(bytes, size);
  if (!is_elf_form) {
    cursor_take(&header, 4);
    return memcmp(bytes, "ZLIB", 4) == 0 ? __builtin_bswap64(cursor_u64(&header)) : 0;
  }
  uint32_t type = cursor_u32(&header);
  cursor_u32(&header);
  return type == ELFCOMPRESS_ZLIB ? cursor_u64(&header) : 0;
}

struct inflater *inflater_new(const struct elf_part *section) {
  struct file_range input = section->bytes;
  uint64_t size = read_header(&input, section->is_compressed);
  if (size == 0 || size > LIMIT_UNWIND_INFLATED_BYTES)
    return NULL;
  struct inflater *inflater = calloc(1, sizeof *inflater);
  if (!inflater)
    return NULL;
  inflater->input = input;
  inflater->output = (struct file_range){
      .fd = memfd_create("debug_frame", MFD_CLOEXEC), .serial = file_serial_next(), .size = size};
  if (inflater->output.fd >= 0 && inflateInit(&inflater->stream) == Z_OK)
    return inflater;
  inflater_free(inflater);
  return NULL;
}

void inflater_free(struct inflater *inflater) {
  if (!inflater)
    return;
  inflateEnd(&inflater->stream);
  fd_close(&inflater->output.fd);
  free(inflater);
}

// Returns 1 at the end of the stream, 0 before it, or a negative errno.
static int inflate_chunk(struct inflater *inflater) {
  uint8_t input[CHUNK_BYTES], output[CHUNK_BYTES];
  z_stream *stream = &inflater->stream;
  size_t size = MIN(sizeof input, inflater->input.size - stream->total_in);
  int result =
      file_read_at(inflater->input.fd, input, size, inflater->input.offset + stream->total_in);
  if (result < 0)
    return result;
  stream->next_in = input;
  stream->avail_in = (uInt)size;
  stream->next_out = output;
  stream->avail_out = sizeof output;
  int status = inflate(stream, Z_NO_FLUSH);
  stream->next_in = stream->next_out = NULL;
  if ((status != Z_OK && status != Z_STREAM_END) || stream->total_out > inflater->output.size)
    return -EBADMSG;
  result = file_write_all(inflater->output.fd, output, sizeof output - stream->avail_out);
  return result < 0 ? result : status == Z_STREAM_END;
}

int inflater_advance(struct inflater *inflater, struct file_range *contents) {
  int result = 0;
  for (size_t done = 0; done < LIMIT_UNWIND_INDEX_SLICE_BYTES && result == 0; done += CHUNK_BYTES)
    result = inflate_chunk(inflater);
  if (result <= 0)
    return result < 0 ? result : -EAGAIN;
  if (inflater->stream.total_out != inflater->output.size)
    return -EBADMSG;
  inflateEnd(&inflater->stream);
  *contents = inflater->output;
  return 0;
}
