#include "backends/recorder/blocks.h"

#include <errno.h>
#include <zlib.h>

enum {
  FORMAT_VERSION = 1,
  WALL_SETTINGS_VERSION = 2,
};

static const char magic[8] = "SONDEREC";

static void append_header(struct buffer *out, uint32_t version, enum blocks_kind kind) {
  buffer_append(out, magic, sizeof magic);
  buffer_append(out, (uint32_t[]){version, kind}, 2 * sizeof(uint32_t));
}

void blocks_append_header(struct buffer *out, enum blocks_kind kind) {
  append_header(out, FORMAT_VERSION, kind);
}

void blocks_append_settings_header(struct buffer *out, bool is_wall_clock) {
  append_header(out, is_wall_clock ? WALL_SETTINGS_VERSION : FORMAT_VERSION, BLOCKS_SETTINGS);
}

static uint32_t checksum(uint32_t size, uint64_t tag, const void *payload) {
  uLong sum = crc32(crc32(0, (const Bytef *)&size, sizeof size), (const Bytef *)&tag, sizeof tag);
  return (uint32_t)(size ? crc32(sum, payload, size) : sum);
}

void blocks_append(struct buffer *out, uint64_t tag, const void *payload, size_t size) {
  buffer_append(out, (uint32_t[]){checksum((uint32_t)size, tag, payload), (uint32_t)size},
                2 * sizeof(uint32_t));
  buffer_append(out, &tag, sizeof tag);
  buffer_append(out, payload, size);
}

int blocks_read_header(struct cursor *file, enum blocks_kind kind) {
  const uint8_t *start = cursor_take(file, sizeof magic);
  uint32_t version = cursor_u32(file), found_kind = cursor_u32(file);
  if (file->failed || memcmp(start, magic, sizeof magic) != 0 || !version)
    return -EBADMSG;
  uint32_t latest = kind == BLOCKS_SETTINGS ? WALL_SETTINGS_VERSION : FORMAT_VERSION;
  return version > latest ? -EPROTONOSUPPORT : found_kind == kind ? 0 : -EBADMSG;
}

bool blocks_read(struct cursor *file, struct block *block) {
  struct cursor rest = *file;
  uint32_t sum = cursor_u32(&rest), size = cursor_u32(&rest);
  block->tag = cursor_u64(&rest);
  block->payload = cursor_slice(&rest, size);
  if (rest.failed || sum != checksum(size, block->tag, block->payload.at))
    return false;
  *file = rest;
  return true;
}

struct segment_contents blocks_read_segment(struct cursor file, struct buffer *out) {
  struct segment_contents contents = {.damaged_bytes = cursor_left(&file)};
  if (blocks_read_header(&file, BLOCKS_SEGMENT) < 0)
    return contents;
  for (struct block block; !contents.is_whole && blocks_read(&file, &block);) {
    contents.last_unix_ns = MAX(contents.last_unix_ns, block.tag);
    contents.is_whole = !cursor_left(&block.payload);
    if (out)
      buffer_append(out, block.payload.at, cursor_left(&block.payload));
  }
  contents.damaged_bytes = cursor_left(&file);
  contents.is_whole &= !contents.damaged_bytes;
  return contents;
}
