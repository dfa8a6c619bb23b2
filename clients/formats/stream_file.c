#include "formats/stream_file.h"

#include "base/file.h"
#include "base/text.h"
#include "formats/output.h"
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

static int create_nameless(const char *folder) {
  int fd = open(folder, O_RDWR | O_TMPFILE | O_CLOEXEC, 0666);
  if (fd >= 0)
    return fd;
  char path[PATH_MAX + 16];
  snprintf(path, sizeof path, "%s/.sonde-XXXXXX", folder);
  fd = mkostemp(path, O_CLOEXEC);
  if (fd >= 0)
    unlink(path);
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
  bool is_done = file->is_live || output_file_commit_nameless(file->output, file->fd);
  return is_done ? 0 : commit_by_copy(file, error);
}
