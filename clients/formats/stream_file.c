#include "formats/stream_file.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "formats/output.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

struct spare_path {
  char text[PATH_MAX + 48];
};

static struct spare_path spare_path(const char *folder) {
  struct spare_path spare;
  snprintf(spare.text, sizeof spare.text, "%s/.sonde-%d-%" PRIx64, folder, getpid(),
           clock_now_ns());
  return spare;
}

static int create_nameless(const char *folder) {
  int fd = open(folder, O_RDWR | O_TMPFILE | O_CLOEXEC, 0666);
  if (fd >= 0)
    return fd;
  struct spare_path spare = spare_path(folder);
  fd = open(spare.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd >= 0)
    unlink(spare.text);
  return fd;
}

int stream_file_open_scratch(struct stream_file *file, const char *near, struct error *error) {
  char path[PATH_MAX];
  TEXT_COPY(path, near);
  const char *chosen = getenv("TMPDIR"), *fallback = chosen && chosen[0] ? chosen : "/var/tmp";
  file->path = near;
  file->fd = strcmp(near, "-") == 0 || text_starts_with(near, "/dev/std")
                 ? -1
                 : create_nameless(dirname(path));
  if (file->fd < 0)
    file->fd = create_nameless(fallback);
  return file->fd < 0 ? ERROR(error, -errno, "cannot make a temporary file in %s: %m", fallback)
                      : 0;
}

int stream_file_open(struct stream_file *file, const char *path, struct error *error) {
  *file = (struct stream_file){.path = path, .fd = -1};
  struct stat status;
  bool is_standard = strcmp(path, "-") == 0;
  file->is_live = is_standard || (stat(path, &status) == 0 && !S_ISREG(status.st_mode) &&
                                  !S_ISDIR(status.st_mode));
  if (!file->is_live) {
    int result = output_file_open(path, &file->output, error);
    return result < 0 ? result : stream_file_open_scratch(file, path, error);
  }
  file->fd = is_standard ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                         : open(path, O_WRONLY | O_NOCTTY | O_CLOEXEC);
  return file->fd < 0 ? ERROR(error, -errno, "cannot write %s: %m", path) : 0;
}

void stream_file_close(struct stream_file *file) {
  if (file->path)
    fd_close(&file->fd);
  buffer_free(&file->pending);
  output_file_free(file->output);
  *file = (struct stream_file){0};
}

int stream_file_flush(struct stream_file *file) {
  if (!file->failure)
    file->failure = file->pending.failed
                        ? -ENOMEM
                        : file_write_all(file->fd, file->pending.data, file->pending.size);
  if (!file->failure)
    file->written += file->pending.size;
  buffer_clear(&file->pending);
  return file->failure;
}

int stream_file_replay(const struct stream_file *file, uint64_t start, stream_file_reader *take,
                       void *context) {
  uint8_t bytes[64 * KIB];
  int result = 0;
  for (uint64_t offset = start; result == 0 && offset < file->written; offset += sizeof bytes) {
    size_t size = (size_t)MIN(sizeof bytes, file->written - offset);
    result = file_read_at(file->fd, bytes, size, offset);
    if (result == 0)
      result = take(context, bytes, size);
  }
  return result;
}

static int append_bytes(void *context, const uint8_t *data, size_t size) {
  struct stream_file *file = context;
  buffer_append(&file->pending, data, size);
  return stream_file_drain(file);
}

int stream_file_append_scratch(struct stream_file *file, const struct stream_file *scratch,
                               uint64_t start) {
  off_t offset = (off_t)start;
  for (ssize_t sent; stream_file_flush(file) == 0 && (uint64_t)offset < scratch->written;) {
    sent = sendfile(file->fd, scratch->fd, &offset, 1024 * MIB);
    if (sent < 0 && errno == EINVAL) // as for a descriptor that appends
      return file->failure = stream_file_replay(scratch, (uint64_t)offset, append_bytes, file);
    if (sent > 0)
      file->written += (uint64_t)sent;
    else if (sent == 0 || errno != EINTR)
      file->failure = sent ? -errno : -EIO;
  }
  return file->failure;
}

// The usual case, with no copy: the nameless file gets the name. False if it cannot.
static bool commit_by_link(const struct stream_file *file) {
  char link[32], path[PATH_MAX];
  snprintf(link, sizeof link, "/proc/self/fd/%d", file->fd);
  struct stat old;
  if (lstat(file->path, &old) < 0) {
    output_give_to_user(file->fd);
    return linkat(AT_FDCWD, link, AT_FDCWD, file->path, AT_SYMLINK_FOLLOW) == 0;
  }
  if (!S_ISREG(old.st_mode))
    return false;
  UNUSED int ignored = fchown(file->fd, old.st_uid, old.st_gid);
  fchmod(file->fd, old.st_mode & 0777);
  TEXT_COPY(path, file->path);
  struct spare_path spare = spare_path(dirname(path));
  // A signal must not end the process while the spare name exists.
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &before);
  bool is_linked = linkat(AT_FDCWD, link, AT_FDCWD, spare.text, AT_SYMLINK_FOLLOW) == 0;
  bool is_in_place = is_linked && rename(spare.text, file->path) == 0;
  if (is_linked && !is_in_place)
    unlink(spare.text);
  sigprocmask(SIG_SETMASK, &before, NULL);
  return is_in_place;
}

static int commit_by_copy(const struct stream_file *file, struct error *error) {
  size_t size = (size_t)file->written;
  void *data = size ? mmap(NULL, size, PROT_READ, MAP_SHARED, file->fd, 0) : NULL;
  if (data == MAP_FAILED)
    return ERROR(error, -errno, "cannot write %s: %m", file->path);
  int result = output_file_commit(file->output, data, size, error);
  if (data)
    munmap(data, size);
  return result;
}

int stream_file_commit(struct stream_file *file, struct error *error) {
  int result = stream_file_flush(file);
  // Some file systems report a full disk no sooner than this.
  if (result == 0 && !file->is_live && fdatasync(file->fd) < 0 && errno != EINVAL)
    result = -errno;
  if (result < 0 && result != -EPIPE) // `head` has seen enough
    return ERROR(error, result, "cannot write %s: %s",
                 strcmp(file->path, "-") == 0 ? "standard output" : file->path, strerror(-result));
  return file->is_live || commit_by_link(file) ? 0 : commit_by_copy(file, error);
}
