#include "formats/input_stream.h"

#include "formats/gzip.h"
#include "profile/memory_limit.h"
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum {
  STEP_BYTES = 256 * KIB, // stays in the processor's cache
};

static int explain(int code, struct error *error) {
  if (code == -EFBIG)
    return ERROR(error, code, "it holds more than %u MiB, which is the limit",
                 LIMIT_PROFILE_FILE_BYTES / MIB);
  if (code == -ENODATA)
    return ERROR(error, code, "its compressed data is cut short; copy the file again");
  if (code == -EBADMSG)
    return ERROR(error, code, "its compressed data is damaged; copy the file again");
  if (code == -EISDIR)
    return ERROR(error, code, "it is a folder; name a profile inside it");
  if (code == -ENOMEM)
    return ERROR(error, code, "it is too large for the memory that sonde may use here");
  return code < 0 ? ERROR(error, code, "%s", strerror(-code)) : 0;
}

// An output takes more memory than reading it back does.
static int check_whole(size_t size) {
  return size > (size_t)LIMIT_PROFILE_FILE_BYTES ? -EFBIG
         : profile_bytes_fit(size / 2)           ? 0
                                                 : -ENOMEM;
}

// Appends some of the file's own bytes. Returns how many, or a negative errno.
static ssize_t read_step(struct input_stream *stream, struct buffer *out) {
  size_t size = MIN(stream->kept.size - stream->replayed, (size_t)STEP_BYTES);
  if (size || stream->fd < 0) {
    if (size)
      buffer_append(out, stream->kept.data + stream->replayed, size);
    stream->replayed += size;
    return out->failed ? -ENOMEM : (ssize_t)size;
  }
  uint8_t *room = buffer_reserve(out, STEP_BYTES);
  ssize_t got = room ? TEMP_FAILURE_RETRY(read(stream->fd, room, STEP_BYTES)) : -1;
  if (got < 0)
    return room ? -errno : -ENOMEM;
  out->size += (size_t)got;
  if (stream->start >= 0)
    return got;
  stream->file_size += (size_t)got;
  if (!got) // a terminal would wait for more
    stream->fd = -1;
  if (stream->forgoes_rewind)
    return got;
  buffer_append(&stream->kept, room, (size_t)got);
  stream->replayed = stream->kept.size;
  return stream->kept.failed ? -ENOMEM : check_whole(stream->kept.size) ?: got;
}

static ssize_t read_at_least(struct input_stream *stream, struct buffer *out, size_t size) {
  ssize_t got = 1;
  while (got > 0 && out->size < size)
    got = read_step(stream, out);
  return got;
}

static int inflate_step(struct input_stream *stream) {
  z_stream *inflater = &stream->inflater;
  ssize_t got = read_at_least(stream, &stream->packed, GZIP_MAGIC_BYTES);
  if (got < 0)
    return (int)got;
  // A file may hold several members, and padding after the last.
  if (stream->is_between_members) {
    stream->has_ended = !gzip_is_compressed(&stream->packed);
    stream->is_between_members = false;
    inflateReset(inflater);
    return 0;
  }
  inflater->next_in = stream->packed.data;
  inflater->avail_in = (uInt)stream->packed.size;
  inflater->avail_out = STEP_BYTES;
  if (!(inflater->next_out = buffer_reserve(&stream->window, STEP_BYTES)))
    return -ENOMEM;
  int status = inflate(inflater, Z_NO_FLUSH);
  buffer_consume(&stream->packed, stream->packed.size - inflater->avail_in);
  stream->window.size += STEP_BYTES - inflater->avail_out;
  stream->inflated_size += STEP_BYTES - inflater->avail_out;
  stream->is_between_members = status == Z_STREAM_END;
  if (stream->inflated_size > (uint64_t)LIMIT_PROFILE_FILE_BYTES)
    return -EFBIG;
  if (status == Z_OK || status == Z_STREAM_END)
    return 0;
  return status == Z_MEM_ERROR ? -ENOMEM : status == Z_BUF_ERROR ? -ENODATA : -EBADMSG;
}

int input_stream_fill(struct input_stream *stream, size_t size, struct error *error) {
  int result = 0;
  while (result == 0 && stream->window.size < size && !stream->has_ended) {
    if (stream->is_gzipped) {
      result = inflate_step(stream);
    } else {
      ssize_t got = read_step(stream, &stream->window);
      stream->has_ended = got == 0;
      result = (int)MIN(got, 0);
    }
  }
  return explain(result, error);
}

void input_stream_forgo_rewind(struct input_stream *stream) {
  stream->forgoes_rewind = true;
}

int input_stream_fill_all(struct input_stream *stream, struct error *error) {
  input_stream_forgo_rewind(stream);
  int result = explain(stream->is_gzipped ? 0 : check_whole(stream->file_size), error);
  while (result == 0 && !stream->has_ended)
    result = input_stream_fill(stream, stream->window.size + 1, error)
                 ?: explain(check_whole(stream->window.size), error);
  return result;
}

static int begin(struct input_stream *stream, struct error *error) {
  ssize_t got = read_at_least(stream, &stream->window, GZIP_MAGIC_BYTES);
  if (got < 0 || !gzip_is_compressed(&stream->window))
    return explain((int)MIN(got, 0), error);
  stream->packed = stream->window;
  stream->window = (struct buffer){0};
  stream->is_gzipped = inflateInit2(&stream->inflater, GZIP_WINDOW_BITS) == Z_OK;
  return explain(stream->is_gzipped ? 0 : -ENOMEM, error);
}

int input_stream_open(struct input_stream *stream, int fd, struct error *error) {
  *stream = (struct input_stream){.fd = fd, .start = -1};
  struct stat status;
  if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode)) {
    stream->start = lseek(fd, 0, SEEK_CUR);
    stream->file_size = (uint64_t)status.st_size;
  }
  return begin(stream, error);
}

int input_stream_open_memory(struct input_stream *stream, struct buffer *data,
                             struct error *error) {
  *stream = (struct input_stream){.file_size = data->size, .fd = -1, .start = -1, .kept = *data};
  *data = (struct buffer){0};
  return begin(stream, error);
}

static void end(struct input_stream *stream) {
  if (stream->is_gzipped)
    inflateEnd(&stream->inflater);
  buffer_free(&stream->packed);
  buffer_free(&stream->window);
}

void input_stream_close(struct input_stream *stream) {
  end(stream);
  buffer_free(&stream->kept);
}

int input_stream_rewind(struct input_stream *stream, struct error *error) {
  end(stream);
  *stream = (struct input_stream){.file_size = stream->file_size,
                                  .fd = stream->fd,
                                  .start = stream->start,
                                  .kept = stream->kept};
  return stream->start >= 0 && lseek(stream->fd, stream->start, SEEK_SET) < 0
             ? explain(-errno, error)
             : begin(stream, error);
}

bool input_stream_starts_with(const struct input_stream *stream, const char *prefix) {
  return stream->window.size >= strlen(prefix) &&
         memcmp(stream->window.data, prefix, strlen(prefix)) == 0;
}
