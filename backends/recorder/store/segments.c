#include "backends/recorder/store/segments.h"

#include "backends/recorder/store/files.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/record.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

// Limit: a segment's file. Past it: it is not used.
#define LIMIT_STORED_SEGMENT_BYTES (16 * MIB)
// Limit: stored segments of a recorder. Past it: the oldest is deleted.
#define LIMIT_STORED_SEGMENTS (128 * KIB)

enum {
  // What a loss of power can cost. A kill of the agent needs no sync at all.
  SYNC_INTERVAL_MS = 10000
};

static const char settings_name[] = "settings";

struct segment_name {
  char text[80];
};

static struct segment_name segment_name(const struct stored_segment *segment) {
  struct segment_name name;
  int length = snprintf(name.text, sizeof name.text, "%010" PRIu64 "-%" PRIu64, segment->sequence,
                        segment->first_unix_ms);
  snprintf(name.text + length, sizeof name.text - (size_t)length, "-%" PRIu64 ".seg",
           segment->last_unix_ms);
  if (segment->is_open)
    text_copy(name.text + length, sizeof name.text - (size_t)length, "-open.seg");
  return name;
}

static int read_whole(int folder_fd, const char *name, struct buffer *out) {
  AUTO_CLOSE int fd = openat(folder_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  return fd < 0 ? -errno : file_read_all(fd, out, LIMIT_STORED_SEGMENT_BYTES);
}

static void set_size(struct stored_recorder *recorder, struct stored_segment *segment,
                     uint64_t bytes) {
  recorder->bytes += disk_bytes(bytes) - disk_bytes(segment->bytes);
  segment->bytes = bytes;
}

static struct stored_segment *insert_segment(struct stored_recorder *recorder, size_t index,
                                             struct stored_segment segment) {
  if (ARRAY_RESERVE(recorder->segments, recorder->segment_capacity, recorder->segment_count + 1) <
      0)
    return NULL;
  struct stored_segment *place = recorder->segments + index;
  memmove(place + 1, place, (recorder->segment_count++ - index) * sizeof *place);
  *place = segment;
  return place;
}

static void delete_segment(struct stored_recorder *recorder, size_t index) {
  struct stored_segment *segment = recorder->segments + index;
  unlinkat(recorder->fd, segment_name(segment).text, 0);
  set_size(recorder, segment, 0);
  memmove(segment, segment + 1, (--recorder->segment_count - index) * sizeof *segment);
  recorder->open_index -= recorder->open_index > index;
}

static struct segment_contents examine(const struct stored_recorder *recorder,
                                       const struct stored_segment *segment) {
  AUTO_BUFFER struct buffer file = {0};
  read_whole(recorder->fd, segment_name(segment).text, &file);
  return blocks_read_segment(cursor_make(file.data, file.size), NULL);
}

static void seal(const struct stored_recorder *recorder, struct stored_segment *segment) {
  struct segment_name open_name = segment_name(segment);
  segment->is_open = false;
  segment->is_open =
      renameat(recorder->fd, open_name.text, recorder->fd, segment_name(segment).text) < 0;
}

static void recover(struct stored_recorder *recorder, struct stored_segment *segment) {
  struct segment_contents contents = examine(recorder, segment);
  segment->last_unix_ms = MAX(contents.last_unix_ns / NS_PER_MS + 1, segment->first_unix_ms);
  seal(recorder, segment);
  if (!contents.is_whole)
    error_format(&recorder->finding,
                 "recorder %s was not shut down in order, so the last seconds of that run are "
                 "missing; its last segment has %" PRIu64 " damaged bytes",
                 recorder->id, contents.damaged_bytes);
}

// Only a name that would be written in just this way is a segment's.
static void load_segment(void *context, const char *name) {
  struct stored_recorder *recorder = context;
  struct stored_segment found = {0};
  char *end;
  found.sequence = strtoull(name, &end, 10);
  found.first_unix_ms = *end ? strtoull(end + 1, &end, 10) : 0;
  found.is_open = strcmp(end, "-open.seg") == 0;
  found.last_unix_ms = *end ? strtoull(end + 1, NULL, 10) : 0;
  struct stat status;
  struct stored_segment *segment;
  if (strcmp(name, segment_name(&found).text) == 0 && found.sequence < INT64_MAX &&
      fstatat(recorder->fd, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status.st_mode) &&
      (segment = insert_segment(recorder, recorder->segment_count, found)))
    set_size(recorder, segment, (uint64_t)status.st_size);
}

static int compare_segments(const void *left, const void *right) {
  const struct stored_segment *a = left, *b = right;
  return (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

static uint64_t settings_changed_ns(const struct stored_recorder *recorder) {
  struct stat status;
  return fstatat(recorder->fd, settings_name, &status, AT_SYMLINK_NOFOLLOW) == 0
             ? timespec_ns(status.st_ctim)
             : 0;
}

int segments_open(struct stored_recorder *recorder, int parent_fd, const char *id) {
  int fd = files_enter(parent_fd, id);
  if (fd < 0)
    return fd;
  *recorder = (struct stored_recorder){.fd = fd, .keep_ms = UINT64_MAX, .open_fd = -1};
  TEXT_COPY(recorder->id, id);
  recorder->settings_changed_ns = settings_changed_ns(recorder);
  files_list(recorder->fd, load_segment, recorder);
  if (recorder->segment_count)
    qsort(recorder->segments, recorder->segment_count, sizeof *recorder->segments,
          compare_segments);
  for (size_t i = 0; i < recorder->segment_count; i++)
    if (recorder->segments[i].is_open)
      recover(recorder, &recorder->segments[i]);
  sonde_StoredRecorder settings;
  segments_read_settings(recorder, &settings);
  return 0;
}

void segments_close(struct stored_recorder *recorder) {
  fd_close(&recorder->open_fd);
  close(recorder->fd);
  free(recorder->segments);
  *recorder = (struct stored_recorder){0};
}

static bool segment_is_intact(const struct stored_recorder *recorder, size_t index) {
  const struct stored_segment *segment = recorder->segments + index;
  return files_has(recorder->fd, segment_name(segment).text, segment->bytes);
}

bool segments_are_intact(const struct stored_recorder *recorder, int parent_fd, bool is_thorough) {
  bool is_intact = files_is_at(recorder->fd, parent_fd, recorder->id) &&
                   settings_changed_ns(recorder) == recorder->settings_changed_ns &&
                   (recorder->open_fd < 0 ||
                    (segment_is_intact(recorder, recorder->open_index) &&
                     files_is_at(recorder->open_fd, recorder->fd,
                                 segment_name(recorder->segments + recorder->open_index).text)));
  for (size_t i = 0; is_intact && is_thorough && i < recorder->segment_count; i++)
    is_intact = segment_is_intact(recorder, i);
  return is_intact;
}

struct store_summary segments_summarize(const struct stored_recorder *recorder) {
  if (!recorder || !recorder->segment_count)
    return (struct store_summary){.next_sequence = 1};
  const struct stored_segment *last = &recorder->segments[recorder->segment_count - 1];
  return (struct store_summary){recorder->bytes, last->sequence + 1,
                                recorder->segments[0].first_unix_ms * NS_PER_MS,
                                last->last_unix_ms * NS_PER_MS};
}

static bool decode_settings(struct stored_recorder *recorder, struct cursor encoded,
                            sonde_StoredRecorder *settings) {
  if (!record_decode(encoded, sonde_StoredRecorder_fields, settings))
    return false;
  recorder->keep_ms = settings->settings.keep_ns / NS_PER_MS;
  return true;
}

void segments_read_settings(struct stored_recorder *recorder, sonde_StoredRecorder *settings) {
  AUTO_BUFFER struct buffer bytes = {0};
  read_whole(recorder->fd, settings_name, &bytes);
  struct cursor file = cursor_make(bytes.data, bytes.size);
  struct block block;
  int result = blocks_read_header(&file, BLOCKS_SETTINGS);
  if (result < 0 || !blocks_read(&file, &block) ||
      !decode_settings(recorder, block.payload, settings)) {
    *settings = (sonde_StoredRecorder){
        .has_settings = true, .settings.keep_ns = INT64_MAX, .is_stopped = true};
    error_format(&recorder->finding,
                 "the settings of recorder %s %s; it is stopped, and its history is kept",
                 recorder->id,
                 result == -EPROTONOSUPPORT ? "are from a later version of sonde"
                                            : "are missing or damaged");
  }
  TEXT_COPY(settings->settings.id, recorder->id);
}

int segments_save_settings(struct stored_recorder *recorder, struct cursor encoded) {
  sonde_StoredRecorder settings;
  AUTO_BUFFER struct buffer file = {0};
  if (!decode_settings(recorder, encoded, &settings))
    return -ENOMEM;
  blocks_append_settings_header(&file, settings.settings.wall_clock);
  blocks_append(&file, 0, encoded.at, cursor_left(&encoded));
  int fd = file.failed ? -ENOMEM : files_begin(recorder->fd);
  if (fd < 0)
    return fd;
  int result = files_end(recorder->fd, fd, settings_name, file_write_all(fd, file.data, file.size));
  if (result == 0)
    recorder->settings_changed_ns = settings_changed_ns(recorder);
  return result;
}

bool segments_drop_oldest(struct stored_recorder *recorder) {
  size_t index = recorder->open_fd >= 0 && recorder->open_index == 0;
  if (index >= recorder->segment_count)
    return false;
  delete_segment(recorder, index);
  return true;
}

void segments_discard(struct stored_recorder *recorder, int parent_fd) {
  while (recorder->segment_count)
    delete_segment(recorder, recorder->segment_count - 1);
  unlinkat(recorder->fd, settings_name, 0);
  unlinkat(parent_fd, recorder->id, AT_REMOVEDIR);
  segments_close(recorder);
}

static void end_segment(struct stored_recorder *recorder) {
  struct stored_segment *ended = recorder->segments + recorder->open_index;
  fdatasync(recorder->open_fd);
  fd_close(&recorder->open_fd);
  seal(recorder, ended);
  uint64_t oldest_ms = ended->last_unix_ms - MIN(ended->last_unix_ms, recorder->keep_ms);
  while (recorder->segment_count > 1 && (recorder->segments[0].last_unix_ms < oldest_ms ||
                                         recorder->segment_count >= LIMIT_STORED_SEGMENTS))
    segments_drop_oldest(recorder);
}

// A segment that comes again from its start replaces what was written of it, unless that is whole.
static int begin_segment(struct stored_recorder *recorder, const struct store_request *request) {
  if (recorder->open_fd >= 0)
    end_segment(recorder);
  uint64_t first_ms = request->first_unix_ns / NS_PER_MS;
  size_t index = recorder->segment_count;
  while (index && recorder->segments[index - 1].sequence >= request->sequence)
    index--;
  if (index < recorder->segment_count && recorder->segments[index].sequence == request->sequence) {
    if (recorder->segments[index].first_unix_ms == first_ms &&
        examine(recorder, recorder->segments + index).is_whole)
      return -EEXIST;
    delete_segment(recorder, index);
  }
  struct stored_segment segment = {request->sequence, first_ms, first_ms, .is_open = true};
  AUTO_CLOSE int fd = openat(recorder->fd, segment_name(&segment).text,
                             O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
  if (fd < 0 || !insert_segment(recorder, index, segment))
    return -errno;
  recorder->open_fd = fd_take(&fd);
  recorder->open_index = index;
  recorder->open_offset = 0;
  recorder->synced_ns = clock_now_ns();
  return 0;
}

int segments_seek(struct stored_recorder *recorder, const struct store_request *request) {
  if (!request->offset)
    return begin_segment(recorder, request);
  return recorder->open_fd >= 0 && recorder->open_offset == request->offset &&
                 recorder->segments[recorder->open_index].sequence == request->sequence
             ? 0
             : -ESPIPE;
}

uint64_t segments_growth(const struct stored_recorder *recorder, size_t size) {
  uint64_t bytes = recorder->segments[recorder->open_index].bytes;
  return disk_bytes(MAX(bytes, BLOCKS_FILE_HEADER_BYTES) + BLOCK_HEADER_BYTES + size) -
         disk_bytes(bytes);
}

// A write that fails is taken back, so that the file ends with a sound block.
static int write_at(int fd, uint64_t offset, const struct buffer *block) {
  int result = lseek(fd, (off_t)offset, SEEK_SET) < 0
                   ? -errno
                   : file_write_all(fd, block->data, block->size);
  return result < 0 && ftruncate(fd, (off_t)offset) < 0 ? -errno : result;
}

int segments_append(struct stored_recorder *recorder, uint64_t last_unix_ns, struct cursor bytes) {
  struct stored_segment *segment = recorder->segments + recorder->open_index;
  AUTO_BUFFER struct buffer block = {0};
  if (!segment->bytes)
    blocks_append_header(&block, BLOCKS_SEGMENT);
  blocks_append(&block, last_unix_ns, bytes.at, cursor_left(&bytes));
  int result = block.failed ? -ENOMEM : write_at(recorder->open_fd, segment->bytes, &block);
  if (result < 0)
    return result;
  set_size(recorder, segment, segment->bytes + block.size);
  segment->last_unix_ms = last_unix_ns / NS_PER_MS + 1;
  recorder->open_offset += cursor_left(&bytes);
  if (!cursor_left(&bytes)) {
    end_segment(recorder);
  } else if (clock_now_ns() - recorder->synced_ns >= SYNC_INTERVAL_MS * NS_PER_MS) {
    fdatasync(recorder->open_fd);
    recorder->synced_ns = clock_now_ns();
  }
  return 0;
}

int segments_read(const struct stored_recorder *recorder, const struct store_request *request,
                  struct store_reply *reply) {
  const struct stored_segment *segment = NULL;
  for (size_t i = 0; !segment && i < recorder->segment_count; i++)
    if (recorder->segments[i].sequence >= request->sequence &&
        recorder->segments[i].last_unix_ms >= request->first_unix_ns / NS_PER_MS &&
        recorder->segments[i].first_unix_ms <= request->last_unix_ns / NS_PER_MS)
      segment = &recorder->segments[i];
  if (!segment)
    return -ENOENT;
  AUTO_BUFFER struct buffer file = {0};
  AUTO_BUFFER struct buffer sound = {0};
  read_whole(recorder->fd, segment_name(segment).text, &file);
  struct cursor header = cursor_make(file.data, file.size);
  struct segment_contents contents = blocks_read_segment(header, &sound);
  if (blocks_read_header(&header, BLOCKS_SEGMENT) == -EPROTONOSUPPORT)
    error_format(&reply->error, "%s/%s is from a later version of sonde", recorder->id,
                 segment_name(segment).text);
  reply->sequence = segment->sequence;
  reply->size = sound.size;
  reply->is_damaged = !contents.is_whole;
  reply->damaged_bytes = contents.damaged_bytes;
  AUTO_CLOSE int fd = memfd_create("segment", MFD_CLOEXEC);
  int result = fd < 0         ? -errno
               : sound.failed ? -ENOMEM
                              : file_write_all(fd, sound.data, sound.size);
  return result < 0 ? result : fd_take(&fd);
}
