// The recorder's files, the stream of a dump, and points in time. The harness writes the checksums,
// so that the fuzzer gets past them, and then damages the file where the input says.
// Exactly the blocks before any damage must be read.
#include "backends/recorder/symbol_snapshot.h"
#include "base/clock.h"
#include "base/file.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "proto/record.h"
#include "proto/recorder.pb.h"
#include "recorder/moment.h"
#include "recorder/replay.h"
#include <assert.h>
#include <errno.h>

#define NOW_UNIX_NS (UINT64_C(1800000000) * NS_PER_S)

enum {
  LARGE_MODULE_BYTES = 513 * KIB, // loses its DWARF
  LONGEST_PLAN_BYTES = 256 * KIB,
};

static void run_dump(const uint8_t *data, size_t size) {
  struct recording recording = {
      .from_ns = NOW_UNIX_NS,
      .to_ns = NOW_UNIX_NS + 600 * NS_PER_S,
      .samples.table = {.slot_ns = size % 3 * NS_PER_MS, .is_coarse = size % 2}};
  struct replay replay = {&recording};
  if (replay_feed(&replay, data, size / 2) == 0)
    replay_feed(&replay, data + size / 2, size - size / 2);
  replay_finish(&replay);
  assert(replay.totals.delivered == recording.sample_count);
  for (size_t i = 0; i < MIN(replay.gap_count, REPLAY_GAPS_KEPT); i++)
    assert(recording.from_ns <= replay.gaps[i].from_unix_ns &&
           replay.gaps[i].from_unix_ns < replay.gaps[i].to_unix_ns &&
           replay.gaps[i].to_unix_ns <= recording.to_ns);
  free(aggregate_modules_in_use(&recording.samples, &recording.decoder));
  replay_free(&replay);
  recording_free(&recording);
}

// Fills `file` with the input's blocks and damages it. `sound` gets the payloads that come before
// the damage and before any empty block. Returns whether anything was damaged.
static bool write_blocks(struct cursor input, enum blocks_kind kind, struct buffer *file,
                         struct buffer *sound) {
  size_t damage_at = cursor_u16(&input);
  uint8_t flipped = cursor_u8(&input);
  blocks_append_header(file, kind);
  for (bool has_ended = false; cursor_left(&input);) {
    uint64_t tag = cursor_varint(&input);
    struct cursor payload = input_piece(&input);
    blocks_append(file, tag, payload.at, cursor_left(&payload));
    has_ended |= !cursor_left(&payload) || file->size > damage_at;
    if (!has_ended)
      buffer_append(sound, payload.at, cursor_left(&payload));
  }
  if (damage_at >= file->size)
    return false;
  if (flipped)
    file->data[damage_at] ^= flipped;
  else
    file->size = damage_at;
  return true;
}

static void run_segment(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer file = {0}, sound = {0}, read = {0}, dump = {0};
  bool is_damaged = write_blocks(cursor_make(data, size), BLOCKS_SEGMENT, &file, &sound);
  struct segment_contents contents = blocks_read_segment(cursor_make(file.data, file.size), &read);
  assert(bytes_equal(&read, sound.data, sound.size) && contents.damaged_bytes <= file.size);
  // A cut can fall just after an empty block, and leave a whole segment.
  assert(!is_damaged || !contents.is_whole || !data[2]);
  record_append(&dump, sonde_RecorderRecord_RECORDER_RECORD_SEGMENT, NULL, 0);
  record_append(&dump, sonde_RecorderRecord_RECORDER_RECORD_BYTES, read.data, read.size);
  run_dump(dump.data, dump.size);
}

static void run_snapshot(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer file = {0}, sound = {0};
  bool is_damaged = write_blocks(cursor_make(data, size), BLOCKS_NAMES, &file, &sound);
  sonde_Module description;
  AUTO_CLOSE int fd =
      symbol_snapshot_open(cursor_make(file.data, file.size), size % 2, &description);
  assert(fd < 0 || !is_damaged || !data[2] || description.kind != sonde_ModuleKind_MODULE_FILE);
}

// The input begins a module. What is kept of it must open, and hold no byte that the module does
// not, except in the section headers.
static void run_module(const uint8_t *data, size_t size) {
  AUTO_CLOSE int fd = input_file(data, size);
  sonde_Module description = {.id = 1, .size = size % 2 ? size : MAX(size, LARGE_MODULE_BYTES)};
  struct fd_source source = fd_source_make(fd);
  CLEANUP(symbol_snapshot_plan_free) struct symbol_snapshot_plan plan = {0};
  if (!size || ftruncate(fd, (off_t)description.size) < 0 ||
      symbol_snapshot_plan(&plan, &source.source, &description, false, 0) < 0 ||
      plan.bytes > LONGEST_PLAN_BYTES)
    return;
  uint64_t headers_size = plan.section_count * sizeof *plan.sections;
  AUTO_BUFFER struct buffer file = {0};
  symbol_snapshot_begin(&file, &description);
  int result;
  while ((result = symbol_snapshot_next(&plan, &file)) == 1)
    continue;
  assert(result == 0);
  AUTO_CLOSE int kept_fd =
      symbol_snapshot_open(cursor_make(file.data, file.size), false, &description);
  AUTO_FREE uint8_t *kept = malloc(size);
  result = kept ? file_read_at(kept_fd, kept, size, 0) : -ENOMEM;
  assert(result == 0);
  for (size_t i = 0; i < size; i++)
    assert(kept[i] == data[i] || !kept[i] || i - plan.sections_offset < headers_size);
}

static void run_moment(const uint8_t *data, size_t size) {
  // With summer time, and without the machine's own zone.
  setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3", true);
  AUTO_FREE char *text = input_text(data, size);
  uint64_t unix_ns, again_ns;
  struct error error;
  if (moment_parse(text, NOW_UNIX_NS, &unix_ns, &error) < 0)
    return;
  assert(unix_ns);
  // An hour comes twice each autumn, so it is the texts that must agree.
  struct moment_text shown = moment_format(unix_ns);
  if (moment_parse(shown.text, NOW_UNIX_NS, &again_ns, &error) == 0)
    assert(strcmp(shown.text, moment_format(again_ns).text) == 0);
}

HARNESS_OF_PARTS({'s', run_segment}, {'k', run_snapshot}, {'e', run_module}, {'d', run_dump},
                 {'t', run_moment})
