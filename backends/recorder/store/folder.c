#include "backends/recorder/store/folder.h"

#include "base/clock.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>

// Limit: for another agent to let go of the folder. Past it: the agent does not start.
#define LIMIT_STORE_LOCK_MS 3000

enum {
  LOCK_RETRY_MS = 20,
  // For the folders themselves, and the settings.
  OVERHEAD_BYTES = 128 * KIB,
};

static const char temporary_name[] = "unfinished";

void folder_list(int fd, void (*visit)(void *context, const char *name), void *context) {
  AUTO_CLOSE int own_fd = openat(fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *listing = own_fd < 0 ? NULL : fdopendir(own_fd);
  if (!listing)
    return;
  fd_take(&own_fd);
  unlinkat(fd, temporary_name, 0);
  for (const struct dirent *entry; (entry = readdir(listing));)
    if (entry->d_name[0] != '.')
      visit(context, entry->d_name);
  closedir(listing);
}

int folder_enter(int parent_fd, const char *name) {
  if (mkdirat(parent_fd, name, 0700) < 0 && errno != EEXIST)
    return -errno;
  int fd = openat(parent_fd, name,
                  O_RDONLY | O_DIRECTORY | O_CLOEXEC | (parent_fd == AT_FDCWD ? 0 : O_NOFOLLOW));
  return fd < 0 ? -errno : fd;
}

int folder_begin_file(int fd) {
  unlinkat(fd, temporary_name, 0);
  int file_fd = openat(fd, temporary_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  return file_fd < 0 ? -errno : file_fd;
}

int folder_end_file(int fd, int file_fd, const char *name, int result) {
  if (result == 0 && (fdatasync(file_fd) < 0 || renameat(fd, temporary_name, fd, name) < 0))
    result = -errno;
  if (result < 0)
    unlinkat(fd, temporary_name, 0);
  close(file_fd);
  return result;
}

// The descriptor, and so the lock, lasts as long as the process.
static int folder_lock(int fd) {
  for (int waited_ms = 0; flock(fd, LOCK_EX | LOCK_NB) < 0; waited_ms += LOCK_RETRY_MS) {
    if (errno != EWOULDBLOCK || waited_ms >= LIMIT_STORE_LOCK_MS)
      return -errno;
    usleep(LOCK_RETRY_MS * 1000);
  }
  return 0;
}

int folder_open(struct folder *folder, const struct store_settings *settings, struct error *error) {
  *folder = (struct folder){settings->path, .most_bytes = settings->most_bytes - OVERHEAD_BYTES};
  int fd = folder_enter(AT_FDCWD, settings->path), result = fd;
  if (fd >= 0 && (result = folder_lock(fd)) == -EWOULDBLOCK)
    return ERROR(error, result, "another agent is using the state folder %s", settings->path);
  if (result >= 0)
    result = folder->recorders_fd = folder_enter(fd, "recorders");
  if (result >= 0)
    result = folder->names_fd = folder_enter(fd, "names");
  if (result < 0)
    return ERROR(error, result, "cannot use %s as the state folder: %s", settings->path,
                 strerror(-result));
  segments_load(folder);
  names_load(folder);
  folder_make_room(folder, 0);
  return 0;
}

static uint64_t folder_bytes(const struct folder *folder) {
  uint64_t bytes = folder->names_bytes;
  for (size_t i = 0; i < ARRAY_SIZE(folder->recorders); i++)
    bytes += folder->recorders[i].bytes;
  return bytes;
}

// Each recorder keeps at least its newest `spared` segments.
static bool drop_oldest_segment(struct folder *folder, size_t spared) {
  struct stored_recorder *oldest = NULL;
  for (size_t i = 0; i < ARRAY_SIZE(folder->recorders); i++) {
    struct stored_recorder *recorder = &folder->recorders[i];
    if (recorder->segment_count > MAX(spared, recorder->open_fd >= 0) &&
        (!oldest || recorder->segments[0].first_unix_ms < oldest->segments[0].first_unix_ms))
      oldest = recorder;
  }
  if (!oldest || !segments_drop_oldest(oldest))
    return false;
  names_drop_unused(folder);
  return true;
}

static uint64_t now_unix_ms(void) {
  return clock_read_ns(CLOCK_REALTIME) / NS_PER_MS;
}

uint64_t folder_oldest_unix_ms(const struct folder *folder) {
  uint64_t oldest_ms = UINT64_MAX;
  for (size_t i = 0; i < ARRAY_SIZE(folder->recorders); i++) {
    const struct stored_recorder *recorder = &folder->recorders[i];
    if (recorder->id[0])
      oldest_ms = MIN(oldest_ms, recorder->segment_count ? recorder->segments[0].first_unix_ms
                                                         : now_unix_ms());
  }
  return oldest_ms;
}

// Segments and names go in the order of their age, so that the history that stays keeps its names.
// But names that are still in use would never go, so those may not take all of the room.
static bool drop_oldest(struct folder *folder) {
  uint64_t in_use_ms = now_unix_ms() - STORE_USE_INTERVAL_MS - LIMIT_SEGMENT_S * 1000;
  uint64_t in_use_bytes = 0;
  TABLE_FOR_EACH (entry, &folder->names) {
    const struct stored_names *names = entry->value;
    in_use_bytes += names->used_unix_ms >= in_use_ms ? names->bytes : 0;
  }
  uint64_t before_ms = in_use_bytes > folder->most_bytes / 4 * 3
                           ? UINT64_MAX
                           : MIN(folder_oldest_unix_ms(folder), in_use_ms);
  return names_drop_oldest(folder, before_ms) || drop_oldest_segment(folder, 0) ||
         names_drop_oldest(folder, UINT64_MAX);
}

bool folder_make_room(struct folder *folder, uint64_t bytes) {
  while (folder_bytes(folder) + bytes > folder->most_bytes)
    if (!drop_oldest(folder))
      return false;
  return true;
}

// If it is another program that fills the disk, it would take all that history gave up. So history
// rolls on within what it had, and gives up half of that at the most.
bool folder_yield_to_disk(struct folder *folder) {
  enum {
    SPARED_SEGMENTS = 4
  };
  folder->full_bytes = MAX(folder->full_bytes, folder_bytes(folder));
  return folder_bytes(folder) > folder->full_bytes / 2 &&
         drop_oldest_segment(folder, SPARED_SEGMENTS);
}
