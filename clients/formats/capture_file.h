// The .sonde file: a whole capture, with every sample's time, and with the addresses and build ids
// that let it be named again. It is written as the capture goes. docs/layouts.md has the layout.
#pragma once

#include "formats/input_stream.h"
#include "profile/filter.h"
#include "symbols/module_names.h"

#define CAPTURE_FILE_MAGIC "\x89SONDE\r\n"
// Raised only for a change that older readers would misread. New records and fields do not need it.
#define CAPTURE_FILE_VERSION 1U

enum {
  CAPTURE_FILE_HEADER_BYTES = sizeof CAPTURE_FILE_MAGIC - 1 + sizeof(uint32_t),
  CAPTURE_BLOCK_HEADER_BYTES = 2 * sizeof(uint32_t), // the payload's size, and its CRC-32
};

enum capture_record {
  CAPTURE_RECORD_INFO = 1,
  CAPTURE_RECORD_TEXT,
  CAPTURE_RECORD_MAPPING,
  CAPTURE_RECORD_FUNCTION,
  CAPTURE_RECORD_LOCATION,
  CAPTURE_RECORD_STACKS,
  CAPTURE_RECORD_THREAD,
  CAPTURE_RECORD_SAMPLES,
  CAPTURE_RECORD_RESET,
  CAPTURE_RECORD_LATE_NAMES,
  CAPTURE_RECORD_END,
  CAPTURE_RECORD_WAIT,
  CAPTURE_RECORD_DROPPED_WAITS,
};

// A sample spells out only the fields that differ from the previous one's, in this order.
enum capture_field {
  CAPTURE_FIELD_THREAD,
  CAPTURE_FIELD_STATE,
  CAPTURE_FIELD_COUNT,
  CAPTURE_FIELD_TIME,
  CAPTURE_FIELD_EVENTS,
  CAPTURE_FIELDS, // a reader skips any later ones
};

enum {
  CAPTURE_FLAG_LACKS_THREADS = 1,
  CAPTURE_FLAG_IS_PARTIAL = 2,
  CAPTURE_FLAG_HAS_WAKERS = 4,
};

// The key of a location that has an address in a module, which no renaming changes. Leaves `key`
// empty for any other.
void capture_file_place(const struct profile *profile, const struct profile_location *location,
                        struct buffer *key);

// For each such key, a hash of its frames' names; 0 if it has had several.
struct place_names {
  struct interner places;
  uint64_t *hashes;
  size_t capacity;
};

// Zeroed is ready.
struct capture_writer {
  struct profile *tables;       // the rows that the file has defined since it last started over
  struct profile_sizes written; // of those
  struct interner texts;
  struct place_names names; // that it has given, also before that
  uint64_t time_us, wait_unix_ns, fields[CAPTURE_FIELDS];
  bool has_begun;
  struct buffer block, samples, waits, record;
};

void capture_writer_free(struct capture_writer *writer);
// These two append whole blocks to `out`, and mark it when out of memory.
// Adds a profile's samples and waits. All of the profiles have one start.
void capture_writer_add(struct capture_writer *writer, const struct profile *profile,
                        struct buffer *out);
// Takes the last word on the info from `whole`, and on names: a runtime may write its map only as
// it exits, and a function's name grows when an overload turns up.
void capture_writer_finish(struct capture_writer *writer, const struct profile *whole,
                           struct buffer *out);

// A whole profile at once. `old` is unused.
int capture_file_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                       struct error *error);

// Adds the samples that pass the filter. `symbols` may be NULL, to keep the names as they are. Of a
// file that is cut short or damaged, all before that is read, and the profile is marked partial.
int capture_file_read(struct profile *profile, struct input_stream *stream,
                      const struct profile_filter *filter, enum profile_times times,
                      const struct symbol_options *symbols, struct error *error);
