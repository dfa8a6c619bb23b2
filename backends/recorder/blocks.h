// The form of every file in the state folder: a header with a version, then checksummed blocks.
// docs/operations.md describes it.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"

enum blocks_kind {
  BLOCKS_SEGMENT = 1,
  BLOCKS_SETTINGS = 2,
  BLOCKS_NAMES = 3,
};

enum {
  BLOCKS_FILE_HEADER_BYTES = 16,
  BLOCK_HEADER_BYTES = 16,
};

struct block {
  uint64_t tag; // its meaning depends on the kind of file
  struct cursor payload;
};

void blocks_append_header(struct buffer *out, enum blocks_kind kind);
// A wall-clock recorder's have a later version, or an earlier agent would resume it by CPU time.
void blocks_append_settings_header(struct buffer *out, bool is_wall_clock);
void blocks_append(struct buffer *out, uint64_t tag, const void *payload, size_t size);

// Returns 0, -EPROTONOSUPPORT for a file of a later version, or -EBADMSG.
int blocks_read_header(struct cursor *file, enum blocks_kind kind);
// False at the end and at a damaged block, where `file` then stays.
bool blocks_read(struct cursor *file, struct block *block);

struct segment_contents {
  uint64_t last_unix_ns;  // 0 if there is no sound block
  uint64_t damaged_bytes; // from the first unsound block on
  bool is_whole;          // it has its last block, which is empty, and nothing after that
};

// Appends the payloads of a segment's sound blocks to `out`, which may be NULL.
struct segment_contents blocks_read_segment(struct cursor file, struct buffer *out);
