#include "symbols/lazy_section.h"
#include "base/clock.h"
#include "base/file.h"
#include "symbols/cache.h"
#include <errno.h>
#include <inttypes.h>
#include <libdeflate.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <zlib.h>

// Limit: inflated debug sections that the client keeps. Past it: the oldest is deleted.
#define LIMIT_SECTION_CACHE_FILES 12U
// Limit: one of them. Past it: it is inflated anew for each capture.
#define LIMIT_SECTION_CACHE_BYTES (32 * MIB)

// The format is the contents, then their CRC-32. Another would get another name.
static const char cache_kind[] = "section2";

enum {
  LOCAL_CHUNK_BYTES = 32 * KIB,
  REMOTE_CHUNK_BYTES = 1 * MIB,
  STREAM_INPUT_BYTES = 32 * KIB,
  // zlib can stop and resume, but libdeflate, which cannot, is about three times as fast. A
  // request beyond this fraction of a section suggests that most of it will be wanted.
  STREAMED_FRACTION = 16,
  CACHED_MIN_BYTES = 512 * KIB,
  CACHE_KEY_BYTES = 128,
};

static int read_chunks(struct lazy_section *section, uint64_t start, uint64_t end) {
  struct file_bytes *file = section->image->file;
  uint64_t chunk_bytes = file_bytes_is_remote(file) ? REMOTE_CHUNK_BYTES : LOCAL_CHUNK_BYTES;
  if (!section->chunk_is_read)
    section->chunk_is_read = calloc((size_t)(section->stored.size / chunk_bytes) + 1, sizeof(bool));
  if (!section->chunk_is_read)
    return -ENOMEM;
  for (uint64_t chunk = start / chunk_bytes; chunk * chunk_bytes < end; chunk++) {
    uint64_t from = chunk * chunk_bytes;
    while (chunk * chunk_bytes < end && !section->chunk_is_read[chunk])
      section->chunk_is_read[chunk++] = true;
    size_t size = (size_t)(MIN(chunk * chunk_bytes, section->stored.size) - from);
    blob_prepare_memory(section->data + from, size);
    int result =
        file_bytes_read(file, section->stored.stored.offset + from, section->data + from, size);
    if (result < 0)
      return result;
  }
  return 0;
}

static void end_stream(struct lazy_section *section) {
  if (section->stream)
    inflateEnd(section->stream);
  free(section->stream);
  section->stream = NULL;
}

static int inflate_start(struct lazy_section *section, uint64_t end) {
  if (!section->stream) {
    section->stream = calloc(1, sizeof *section->stream);
    if (!section->stream || inflateInit(section->stream) != Z_OK)
      return -ENOMEM;
  }
  z_stream *stream = section->stream;
  while (section->ready_bytes < end) {
    uint8_t input[STREAM_INPUT_BYTES];
    size_t size = (size_t)MIN(sizeof input, section->stored.stored.size - section->consumed_bytes);
    int result = file_bytes_read(
        section->image->file, section->stored.stored.offset + section->consumed_bytes, input, size);
    if (result < 0)
      return result;
    stream->next_in = input;
    stream->avail_in = (uInt)size;
    stream->next_out = section->data + section->ready_bytes;
    stream->avail_out =
        (uInt)MIN(end + STREAM_INPUT_BYTES, section->stored.size) - (uInt)section->ready_bytes;
    int status = inflate(stream, Z_NO_FLUSH);
    section->consumed_bytes = stream->total_in;
    section->ready_bytes = stream->total_out;
    if (status != Z_OK)
      return -EBADMSG;
  }
  return 0;
}

// A compressed section can only be inflated from its start, so one sample in malloc would cost
// every capture most of libc's debug info. Images of file systems repeat inode numbers and times.
static bool cache_key(const struct lazy_section *section, char key[static CACHE_KEY_BYTES]) {
  const struct debug_section *stored = &section->stored;
  const struct stat *file = file_bytes_status(section->image->file);
  if (!file || stored->size < CACHED_MIN_BYTES || stored->size > LIMIT_SECTION_CACHE_BYTES)
    return false;
  snprintf(key, CACHE_KEY_BYTES, "%.40s-%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64,
           section->image->build_id, (uint64_t)file->st_dev, (uint64_t)file->st_ino,
           timespec_ns(file->st_ctim), stored->stored.offset);
  return true;
}

static bool map_cached(struct lazy_section *section) {
  char key[CACHE_KEY_BYTES];
  uint64_t file_size = 0;
  size_t size = (size_t)section->stored.size;
  AUTO_CLOSE int fd = cache_key(section, key) ? cache_open(cache_kind, key, &file_size) : -1;
  uint32_t sum;
  if (fd < 0 || file_size != size + sizeof sum || file_read_at(fd, &sum, sizeof sum, size) < 0 ||
      mmap(section->data, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, fd, 0) ==
          MAP_FAILED)
    return false;
  // What follows the contents in their last page must still be zero.
  memset(section->data + size, 0, MIN(sizeof sum, -size % (size_t)getpagesize()));
  // A power cut can leave a file with its whole size and not its contents.
  if (libdeflate_crc32(0, section->data, size) != sum)
    return false;
  section->ready_bytes = size;
  return true;
}

static int inflate_all(struct lazy_section *section) {
  size_t size = (size_t)section->stored.size;
  char key[CACHE_KEY_BYTES];
  end_stream(section);
  section->ready_bytes = size;
  blob_prepare_memory(section->data, size + MIB);
  int result = debug_section_read(section->image, &section->stored, section->data);
  if (result == 0 && cache_key(section, key)) {
    uint32_t sum = libdeflate_crc32(0, section->data, size);
    const struct iovec parts[] = {{section->data, size}, {&sum, sizeof sum}};
    cache_store(cache_kind, key, parts, ARRAY_SIZE(parts), LIMIT_SECTION_CACHE_FILES);
  }
  return result;
}

bool lazy_section_need(struct lazy_section *section, uint64_t offset, uint64_t size) {
  const struct debug_section *stored = &section->stored;
  if (section->has_failed || offset >= stored->size)
    return !section->has_failed;
  uint64_t end = offset + MIN(size, stored->size - offset);
  if (end <= section->ready_bytes ||
      (stored->compression != SECTION_PLAIN && !section->ready_bytes && map_cached(section)))
    return true;
  int result;
  if (stored->compression == SECTION_PLAIN)
    result = read_chunks(section, offset, end);
  else if (stored->compression == SECTION_ZLIB && end <= stored->size / STREAMED_FRACTION &&
           end + STREAM_INPUT_BYTES < stored->size)
    result = inflate_start(section, end);
  else
    result = inflate_all(section);
  section->has_failed = elf_image_note(section->image, result) < 0;
  return !section->has_failed;
}

void lazy_section_free(struct lazy_section *section) {
  end_stream(section);
  free(section->chunk_is_read);
  section->chunk_is_read = NULL;
}
