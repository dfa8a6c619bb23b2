// The recorders in the state folder: a folder for each, with its settings and its segments.
#include "backends/recorder/store/folder.h"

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

static struct stored_segment *add_segment(struct stored_recorder *recorder,
                                          struct stored_segment segment) {
  if (ARRAY_RESERVE(recorder->segments, recorder->segment_capacity, recorder->segment_count + 1) <
      0)
    return NULL;
  recorder->segments[recorder->segment_count] = segment;
  return &recorder->segments[recorder->segment_count++];
}

static void seal(const struct stored_recorder *recorder, struct stored_segment *segment) {
  struct segment_name open_name = segment_name(segment);
  segment->is_open = false;
  segment->is_open =
      renameat(recorder->fd, open_name.text, recorder->fd, segment_name(segment).text) < 0;
}

static void recover(struct stored_recorder *recorder, struct stored_segment *segment) {
  AUTO_BUFFER struct buffer file = {0};
  read_whole(recorder->fd, segment_name(segment).text, &file);
  struct segment_contents contents = blocks_read_segment(cursor_make(file.data, file.size), NULL);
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
      (segment = add_segment(recorder, found)))
    set_size(recorder, segment, (uint64_t)status.st_size);
}

static int compare_segments(const void *left, const void *right) {
  const struct stored_segment *a = left, *b = right;
  return (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

struct stored_recorder *segments_recorder(struct folder *folder, const char *id, bool create) {
  struct stored_recorder *unused = NULL;
  for (size_t i = ARRAY_SIZE(folder->recorders); i-- > 0;)
    if (!folder->recorders[i].id[0])
      unused = &folder->recorders[i];
    else if (strcmp(folder->recorders[i].id, id) == 0)
      return &folder->recorders[i];
  int fd =
      create && unused && store_id_is_valid(id) ? folder_enter(folder->recorders_fd, id) : -ENOENT;
  if (fd < 0) {
    errno = -fd;
    return NULL;
  }
  *unused = (struct stored_recorder){.fd = fd, .keep_ms = UINT64_MAX, .open_fd = -1};
  TEXT_COPY(unused->id, id);
  return unused;
}

static void load_recorder(void *context, const char *id) {
  struct stored_recorder *recorder = segments_recorder(context, id, true);
  if (!recorder)
    return;
  folder_list(recorder->fd, load_segment, recorder);
  if (recorder->segment_count)
    qsort(recorder->segments, recorder->segment_count, sizeof *recorder->segments,
          compare_segments);
  for (size_t i = 0; i < recorder->segment_count; i++)
    if (recorder->segments[i].is_open)
      recover(recorder, &recorder->segments[i]);
  sonde_StoredRecorder settings;
  segments_read_settings(recorder, &settings);
}

void segments_load(struct folder *folder) {
  folder_list(folder->recorders_fd, load_recorder, folder);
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
  blocks_append_header(&file, BLOCKS_SETTINGS);
  blocks_append(&file, 0, encoded.at, cursor_left(&encoded));
  int fd = file.failed || !decode_settings(recorder, encoded, &settings)
               ? -ENOMEM
               : folder_begin_file(recorder->fd);
  return fd < 0 ? fd
                : folder_end_file(recorder->fd, fd, settings_name,
                                  file_write_all(fd, file.data, file.size));
}

bool segments_drop_oldest(struct stored_recorder *recorder) {
  if (recorder->segment_count <= (recorder->open_fd >= 0))
    return false;
  unlinkat(recorder->fd, segment_name(recorder->segments).text, 0);
  set_size(recorder, recorder->segments, 0);
  memmove(recorder->segments, recorder->segments + 1,
          --recorder->segment_count * sizeof *recorder->segments);
  return true;
}

void segments_discard(struct folder *folder, struct stored_recorder *recorder) {
  fd_close(&recorder->open_fd);
  while (recorder->segment_count)
    unlinkat(recorder->fd, segment_name(&recorder->segments[--recorder->segment_count]).text, 0);
  unlinkat(recorder->fd, settings_name, 0);
  unlinkat(folder->recorders_fd, recorder->id, AT_REMOVEDIR);
  close(recorder->fd);
  free(recorder->segments);
  *recorder = (struct stored_recorder){0};
  names_drop_unused(folder);
}

static struct stored_segment *last_segment(const struct stored_recorder *recorder) {
  return recorder->segment_count ? &recorder->segments[recorder->segment_count - 1] : NULL;
}

static void end_segment(struct folder *folder, struct stored_recorder *recorder) {
  struct stored_segment *last = last_segment(recorder);
  fdatasync(recorder->open_fd);
  fd_close(&recorder->open_fd);
  seal(recorder, last);
  uint64_t oldest_ms = last->last_unix_ms - MIN(last->last_unix_ms, recorder->keep_ms);
  while (recorder->segment_count > 1 && (recorder->segments[0].last_unix_ms < oldest_ms ||
                                         recorder->segment_count >= LIMIT_STORED_SEGMENTS))
    segments_drop_oldest(recorder);
  names_drop_unused(folder);
}

// A segment that comes again from its start replaces what was written of it.
static int begin_segment(struct folder *folder, struct stored_recorder *recorder,
                         const struct store_request *request) {
  if (recorder->open_fd >= 0)
    end_segment(folder, recorder);
  struct stored_segment *last = last_segment(recorder);
  if (last && last->sequence == request->sequence) {
    unlinkat(recorder->fd, segment_name(last).text, 0);
    set_size(recorder, last, 0);
    recorder->segment_count--;
  }
  uint64_t first_ms = request->first_unix_ns / NS_PER_MS;
  struct stored_segment segment = {request->sequence, first_ms, first_ms, .is_open = true};
  AUTO_CLOSE int fd = openat(recorder->fd, segment_name(&segment).text,
                             O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
  if (fd < 0 || !add_segment(recorder, segment))
    return -errno;
  recorder->open_fd = fd_take(&fd);
  recorder->open_offset = 0;
  recorder->synced_ns = clock_now_ns();
  return 0;
}

// A write that fails is taken back, so that the file ends with a sound block.
static int write_block(struct folder *folder, struct stored_recorder *recorder,
                       const struct buffer *block) {
  uint64_t size = last_segment(recorder)->bytes;
  if (!folder_make_room(folder, disk_bytes(size + block->size) - disk_bytes(size)))
    return -EFBIG;
  for (;;) {
    int result = lseek(recorder->open_fd, (off_t)size, SEEK_SET) < 0
                     ? -errno
                     : file_write_all(recorder->open_fd, block->data, block->size);
    if (result == 0)
      set_size(recorder, last_segment(recorder), size + block->size);
    if (result == 0 || ftruncate(recorder->open_fd, (off_t)size) < 0 ||
        (result != -ENOSPC && result != -EDQUOT) || !folder_yield_to_disk(folder))
      return result;
  }
}

int segments_append(struct folder *folder, struct stored_recorder *recorder,
                    const struct store_request *request, struct cursor bytes) {
  int result = request->offset ? 0 : begin_segment(folder, recorder, request);
  if (result < 0)
    return result;
  if (recorder->open_fd < 0 || last_segment(recorder)->sequence != request->sequence ||
      recorder->open_offset != request->offset)
    return -ESPIPE;
  AUTO_BUFFER struct buffer block = {0};
  if (!request->offset)
    blocks_append_header(&block, BLOCKS_SEGMENT);
  blocks_append(&block, request->last_unix_ns, bytes.at, cursor_left(&bytes));
  result = block.failed ? -ENOMEM : write_block(folder, recorder, &block);
  if (result < 0)
    return result;
  last_segment(recorder)->last_unix_ms = request->last_unix_ns / NS_PER_MS + 1;
  recorder->open_offset += cursor_left(&bytes);
  if (!cursor_left(&bytes)) {
    end_segment(folder, recorder);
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
