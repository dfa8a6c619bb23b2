#include "backends/recorder/store/folder.h"

#include "backends/recorder/store/files.h"
#include "base/clock.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/statfs.h>

// Limit: for another agent to let go of the folder. Past it: the agent does not start.
#define LIMIT_STORE_LOCK_MS 3000
// Limit: files whose names are stored. Past it: the oldest is deleted.
#define LIMIT_STORED_NAMES (16 * KIB)

enum {
  LOCK_RETRY_MS = 20,
  // For the folders themselves, and the settings.
  OVERHEAD_BYTES = 128 * KIB,
  // Looking at every file takes at most one part in this many of a core.
  AUDIT_SHARE = 20000,
};

static const char recorders_name[] = "recorders";

static uint64_t folder_bytes(const struct folder *folder) {
  uint64_t bytes = folder->names.bytes;
  for (size_t i = 0; i < ARRAY_SIZE(folder->recorders); i++)
    bytes += folder->recorders[i].bytes;
  return bytes;
}

static uint64_t now_unix_ms(void) {
  return clock_read_ns(CLOCK_REALTIME) / NS_PER_MS;
}

// When the stored history begins; UINT64_MAX with no recorder.
static uint64_t folder_oldest_unix_ms(const struct folder *folder) {
  uint64_t oldest_ms = UINT64_MAX;
  for (size_t i = 0; i < ARRAY_SIZE(folder->recorders); i++) {
    const struct stored_recorder *recorder = &folder->recorders[i];
    if (recorder->id[0])
      oldest_ms = MIN(oldest_ms, recorder->segment_count ? recorder->segments[0].first_unix_ms
                                                         : now_unix_ms());
  }
  return oldest_ms;
}

// Those that no stored segment can refer to.
static void drop_unused_names(struct folder *folder) {
  uint64_t needed_ms = folder_oldest_unix_ms(folder);
  while (names_drop_oldest(&folder->names, needed_ms - MIN(needed_ms, 2 * STORE_USE_INTERVAL_MS)))
    continue;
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
  drop_unused_names(folder);
  return true;
}

// Segments and names go in the order of their age, so that the history that stays keeps its names.
// But names that are still in use would never go, so those may not take all of the room.
static bool drop_oldest(struct folder *folder) {
  uint64_t in_use_ms = now_unix_ms() - STORE_USE_INTERVAL_MS - LIMIT_SEGMENT_S * 1000;
  uint64_t in_use_bytes = 0;
  TABLE_FOR_EACH (entry, &folder->names.snapshots) {
    const struct stored_snapshot *snapshot = entry->value;
    in_use_bytes += snapshot->used_unix_ms >= in_use_ms ? disk_bytes(snapshot->size) : 0;
  }
  uint64_t before_ms = in_use_bytes > folder->most_bytes / 4 * 3
                           ? UINT64_MAX
                           : MIN(folder_oldest_unix_ms(folder), in_use_ms);
  return names_drop_oldest(&folder->names, before_ms) || drop_oldest_segment(folder, 0) ||
         names_drop_oldest(&folder->names, UINT64_MAX);
}

// False if `bytes` more cannot fit.
static bool make_room(struct folder *folder, uint64_t bytes) {
  while (folder_bytes(folder) + bytes > folder->most_bytes)
    if (!drop_oldest(folder))
      return false;
  return true;
}

// If it is another program that fills the disk, it would take all that history gave up. So history
// rolls on within what it had, and gives up half of that at the most.
static bool yield_to_disk(struct folder *folder) {
  enum {
    SPARED_SEGMENTS = 4
  };
  folder->full_bytes = MAX(folder->full_bytes, folder_bytes(folder));
  return folder_bytes(folder) > folder->full_bytes / 2 &&
         drop_oldest_segment(folder, SPARED_SEGMENTS);
}

struct stored_recorder *folder_recorder(struct folder *folder, const char *id, bool create) {
  struct stored_recorder *unused = NULL;
  for (size_t i = ARRAY_SIZE(folder->recorders); i-- > 0;)
    if (!folder->recorders[i].id[0])
      unused = &folder->recorders[i];
    else if (strcmp(folder->recorders[i].id, id) == 0)
      return &folder->recorders[i];
  int result = create && unused && store_id_is_valid(id)
                   ? segments_open(unused, folder->recorders_fd, id)
                   : -ENOENT;
  errno = -result;
  return result < 0 ? NULL : unused;
}

static void load_recorder(void *context, const char *id) {
  folder_recorder(context, id, true);
}

// Anyone may have made a folder where the agent's was, if that is in a place like /tmp.
static int folder_take(struct folder *folder, int wait_ms) {
  AUTO_CLOSE int fd = files_enter(AT_FDCWD, folder->path);
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0)
    return fd < 0 ? fd : -errno;
  if (folder->generation && status.st_uid != folder->owner && status.st_uid != geteuid() &&
      status.st_uid != 0)
    return -EPERM;
  for (; flock(fd, LOCK_EX | LOCK_NB) < 0; wait_ms -= LOCK_RETRY_MS) {
    if (errno != EWOULDBLOCK || wait_ms <= 0)
      return -errno;
    usleep(LOCK_RETRY_MS * 1000);
  }
  folder->owner = folder->generation ? folder->owner : status.st_uid;
  folder->fd = fd_take(&fd);
  return 0;
}

static void folder_unload(struct folder *folder) {
  for (size_t i = 0; i < ARRAY_SIZE(folder->recorders); i++)
    if (folder->recorders[i].id[0])
      segments_close(&folder->recorders[i]);
  names_close(&folder->names);
  fd_close(&folder->recorders_fd);
  folder->full_bytes = folder->refused_bytes = 0;
  folder->generation = clock_now_ns();
}

static int folder_load(struct folder *folder, int wait_ms, struct error *error) {
  if (!files_is_at(folder->fd, AT_FDCWD, folder->path))
    fd_close(&folder->fd);
  int result = folder->fd < 0 ? folder_take(folder, wait_ms) : 0;
  if (result == -EWOULDBLOCK)
    return ERROR(error, result, "another agent is using the state folder %s", folder->path);
  AUTO_CLOSE int fd = result < 0 ? result : files_enter(folder->fd, recorders_name);
  if ((result = fd) < 0 || (result = names_open(&folder->names, folder->fd)) < 0)
    return ERROR(error, result, "cannot use %s as the state folder: %s", folder->path,
                 strerror(-result));
  folder->recorders_fd = fd_take(&fd);
  folder->generation = clock_now_ns();
  files_list(folder->recorders_fd, load_recorder, folder);
  make_room(folder, 0);
  return 0;
}

int folder_open(struct folder *folder, const struct store_settings *settings, struct error *error) {
  *folder = (struct folder){settings->path, -1, -1,
                            .most_bytes = settings->most_bytes - OVERHEAD_BYTES, .names.fd = -1};
  return folder_load(folder, LIMIT_STORE_LOCK_MS, error);
}

static bool folder_is_intact(const struct folder *folder, bool is_thorough) {
  bool is_intact = names_are_intact(&folder->names, folder->fd, is_thorough) &&
                   files_is_at(folder->fd, AT_FDCWD, folder->path) &&
                   files_is_at(folder->recorders_fd, folder->fd, recorders_name);
  for (size_t i = 0; is_intact && i < ARRAY_SIZE(folder->recorders); i++)
    is_intact = !folder->recorders[i].id[0] ||
                segments_are_intact(&folder->recorders[i], folder->recorders_fd, is_thorough);
  return is_intact;
}

// For all that a full disk refused or pushed out. With less, old history would push out the new.
static bool disk_has_room_again(const struct folder *folder) {
  struct statfs disk;
  uint64_t given_up_bytes = folder->full_bytes - MIN(folder->full_bytes, folder_bytes(folder));
  return folder->refused_bytes && fstatfs(folder->fd, &disk) == 0 &&
         (disk.f_ffree || !disk.f_files) &&
         disk.f_bavail * (uint64_t)disk.f_bsize >=
             given_up_bytes + folder->refused_bytes + OVERHEAD_BYTES;
}

int folder_check(struct folder *folder, enum folder_check check, struct error *error) {
  if (folder->recorders_fd < 0)
    return folder_load(folder, 0, error);
  bool is_thorough = check == FOLDER_CHECK_THOROUGH ||
                     (check == FOLDER_CHECK_PERIODIC && clock_now_ns() >= folder->next_audit_ns);
  uint64_t cpu_ns = clock_cpu_ns();
  bool is_intact = folder_is_intact(folder, is_thorough);
  if (is_thorough)
    folder->next_audit_ns = clock_now_ns() + (clock_cpu_ns() - cpu_ns) * AUDIT_SHARE;
  if (is_intact && (check == FOLDER_CHECK_QUICK || !disk_has_room_again(folder)))
    return 0;
  if (!is_thorough) // which finds the snapshots that were cut short, while their sizes are known
    names_are_intact(&folder->names, folder->fd, true);
  folder_unload(folder);
  return folder_load(folder, 0, error);
}

void folder_discard(struct folder *folder, struct stored_recorder *recorder) {
  segments_discard(recorder, folder->recorders_fd);
  drop_unused_names(folder);
}

static bool note_full_disk(struct folder *folder, int result, uint64_t bytes) {
  if (result == -ENOSPC)
    folder->refused_bytes = MAX(folder->refused_bytes, disk_bytes(bytes + 1));
  return result == -ENOSPC || result == -EDQUOT;
}

int folder_append(struct folder *folder, struct stored_recorder *recorder,
                  const struct store_request *request, struct cursor bytes) {
  int result = segments_seek(recorder, request);
  if (result < 0)
    return result;
  if (!make_room(folder, segments_growth(recorder, cursor_left(&bytes))))
    return -EFBIG;
  do
    result = segments_append(recorder, request->last_unix_ns, bytes);
  while (note_full_disk(folder, result, cursor_left(&bytes)) && yield_to_disk(folder));
  if (!cursor_left(&bytes))
    drop_unused_names(folder);
  return result;
}

int folder_keep(struct folder *folder, const struct store_request *request,
                const sonde_Module *description, int fd) {
  bool can_grow = description->kind == sonde_ModuleKind_MODULE_JIT && fd >= 0;
  if (names_touch(&folder->names, description->key, request->is_debug_file) && !can_grow)
    return 0;
  if (fd < 0 && description->kind != sonde_ModuleKind_MODULE_KERNEL)
    return -ENODATA;
  CLEANUP(names_draft_free) struct names_draft draft = {0};
  int result = names_draft(&draft, request, description, fd);
  if (result < 0)
    return result;
  if (draft.offset + draft.bytes > store_most_names_bytes(folder->most_bytes))
    return -EFBIG;
  if (folder->names.snapshots.count >= LIMIT_STORED_NAMES)
    names_drop_oldest(&folder->names, UINT64_MAX);
  if (!make_room(folder, disk_bytes(draft.bytes)))
    return -EFBIG;
  result = names_write(&folder->names, &draft);
  note_full_disk(folder, result, draft.bytes);
  return result;
}
