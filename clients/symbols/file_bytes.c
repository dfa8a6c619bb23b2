#include "symbols/file_bytes.h"
#include "base/file.h"
#include "base/hash.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdatomic.h>
#include <stdio.h>

// Limit: descriptors held for later reads. Past it: files are opened again by path; a replaced one
// loses its lines.
#define LIMIT_MODULE_HELD_FILES 64U

enum {
  WINDOW_BYTES = 64 * KIB,     // a round trip costs more than this many bytes do
  FINGERPRINT_BYTES = 4 * KIB, // holds the headers and the build id
};

enum descriptor_state {
  DESCRIPTOR_NONE,
  DESCRIPTOR_BORROWED,
  DESCRIPTOR_OPENED,
  DESCRIPTOR_HELD, // counts against LIMIT_MODULE_HELD_FILES
};

struct window {
  uint8_t *data;
  uint64_t offset;
  size_t size;
};

struct file_bytes {
  uint64_t size;
  uint8_t *memory;

  int fd;
  enum descriptor_state descriptor;
  char *path;
  struct stat identity;

  struct remote_file remote, fallback;
  struct window head, recent;
  uint64_t fingerprint;
  bool is_settled;
};

static atomic_uint held_files;

static struct file_bytes *file_bytes_new(uint64_t size) {
  struct file_bytes *file = calloc(1, sizeof *file);
  if (file) {
    file->size = size;
    file->fd = -1;
  }
  return file;
}

// A target chooses its paths, and merely opening a device or a FIFO can act or block.
static int open_regular(const char *path) {
  struct stat status;
  if (stat(path, &status) < 0 || !S_ISREG(status.st_mode))
    return -1;
  return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
}

struct file_bytes *file_bytes_from_fd(int fd) {
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0 || !S_ISREG(status.st_mode))
    return NULL;
  struct file_bytes *file = file_bytes_new((uint64_t)status.st_size);
  if (file) {
    file->fd = fd;
    file->descriptor = DESCRIPTOR_BORROWED;
    file->identity = status;
  }
  return file;
}

struct file_bytes *file_bytes_from_path(const char *path) {
  AUTO_CLOSE int fd = open_regular(path);
  struct file_bytes *file = file_bytes_from_fd(fd);
  if (file) {
    file->fd = fd_take(&fd);
    file->descriptor = DESCRIPTOR_OPENED;
    file->path = strdup(path);
  }
  return file;
}

struct file_bytes *file_bytes_from_remote(const struct remote_file *remote) {
  struct file_bytes *file = remote->size && remote->read ? file_bytes_new(remote->size) : NULL;
  if (file)
    file->remote = *remote;
  return file;
}

void file_bytes_set_fallback(struct file_bytes *file, const struct remote_file *remote) {
  if (file && remote->size == file->size)
    file->fallback = *remote;
}

struct file_bytes *file_bytes_from_memory(void *memory, size_t size) {
  struct file_bytes *file = memory ? file_bytes_new(size) : NULL;
  if (file)
    file->memory = memory;
  else
    free(memory);
  return file;
}

static void window_drop(struct window *window) {
  free(window->data);
  *window = (struct window){0};
}

static void release_descriptor(struct file_bytes *file) {
  if (file->descriptor == DESCRIPTOR_HELD)
    held_files--;
  if (file->descriptor != DESCRIPTOR_BORROWED)
    fd_close(&file->fd);
  file->fd = -1;
  file->descriptor = DESCRIPTOR_NONE;
}

void file_bytes_free(struct file_bytes *file) {
  if (!file)
    return;
  release_descriptor(file);
  window_drop(&file->head);
  window_drop(&file->recent);
  free(file->path);
  free(file->memory);
  free(file);
}

uint64_t file_bytes_size(const struct file_bytes *file) {
  return file->size;
}

bool file_bytes_is_remote(const struct file_bytes *file) {
  return file->remote.read != NULL;
}

const char *file_bytes_path(const struct file_bytes *file) {
  return file->path;
}

const struct stat *file_bytes_status(const struct file_bytes *file) {
  return file->identity.st_ino ? &file->identity : NULL;
}

static bool same_time(struct timespec a, struct timespec b) {
  return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

// Deleting or renaming a file moves its change time and leaves its bytes alone, so that time
// counts only for a file opened anew, whose inode number may have been reused.
static bool is_unchanged(const struct file_bytes *file, int fd) {
  const struct stat *then = &file->identity;
  struct stat now;
  return fstat(fd, &now) == 0 && now.st_dev == then->st_dev && now.st_ino == then->st_ino &&
         now.st_size == then->st_size && same_time(now.st_mtim, then->st_mtim) &&
         (fd == file->fd || same_time(now.st_ctim, then->st_ctim));
}

static int read_local(struct file_bytes *file, uint64_t offset, void *out, size_t size) {
  AUTO_CLOSE int reopened = file->fd < 0 && file->path ? open_regular(file->path) : -1;
  int fd = file->fd >= 0 ? file->fd : reopened;
  int result = file_read_at(fd, out, size, offset);
  if (is_unchanged(file, fd))
    return result;
  return file->fallback.read && file->fallback.read(file->fallback.context, offset, out, size) == 0
             ? 0
             : -ESTALE;
}

// Catches a rewrite that a time stamp misses, or that happened on the agent's machine.
static int check_fingerprint(struct file_bytes *file) {
  uint8_t start[FINGERPRINT_BYTES];
  size_t size = (size_t)MIN(file->size, sizeof start);
  int result = file->remote.read ? file->remote.read(file->remote.context, 0, start, size)
                                 : read_local(file, 0, start, size);
  if (result < 0)
    return result;
  uint64_t fingerprint = hash_bytes(start, size);
  if (!file->is_settled)
    file->fingerprint = fingerprint;
  return fingerprint == file->fingerprint ? 0 : -ESTALE;
}

static bool window_copy(const struct window *window, uint64_t offset, void *out, size_t size) {
  if (!window->data || offset < window->offset || offset + size > window->offset + window->size)
    return false;
  memcpy(out, window->data + (offset - window->offset), size);
  return true;
}

static int read_ahead(struct file_bytes *file, uint64_t offset, void *out, size_t size) {
  if (window_copy(&file->head, offset, out, size) || window_copy(&file->recent, offset, out, size))
    return 0;
  if (size >= WINDOW_BYTES)
    return file->remote.read(file->remote.context, offset, out, size);

  struct window *window = offset ? &file->recent : &file->head;
  window_drop(window);
  window->size = (size_t)MIN(file->size, WINDOW_BYTES);
  window->offset = MIN(offset, file->size - window->size);
  window->data = malloc(window->size);
  if (!window->data)
    return -ENOMEM;
  int result = file->remote.read(file->remote.context, window->offset, window->data, window->size);
  if (result < 0)
    window_drop(window);
  else
    window_copy(window, offset, out, size);
  return result;
}

int file_bytes_read(struct file_bytes *file, uint64_t offset, void *out, size_t size) {
  if (offset > file->size || size > file->size - offset)
    return -EBADMSG;
  if (!size)
    return 0;
  if (file->memory) {
    memcpy(out, file->memory + offset, size);
    return 0;
  }
  if (!file->is_settled)
    return file->remote.read ? read_ahead(file, offset, out, size)
                             : read_local(file, offset, out, size);
  int result = file->remote.read ? file->remote.read(file->remote.context, offset, out, size)
                                 : read_local(file, offset, out, size);
  return result < 0 ? result : check_fingerprint(file);
}

static char *path_of_descriptor(int fd) {
  char link[64], path[PATH_MAX];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  ssize_t length = readlink(link, path, sizeof path);
  return length > 0 ? strndup(path, (size_t)length) : NULL;
}

static void settle_descriptor(struct file_bytes *file, bool expect_reads) {
  bool may_hold = expect_reads && held_files < LIMIT_MODULE_HELD_FILES;
  int held = may_hold ? fcntl(file->fd, F_DUPFD_CLOEXEC, 0) : -1;
  if (!file->path)
    file->path = path_of_descriptor(file->fd);
  release_descriptor(file);
  if (held >= 0) {
    held_files++;
    file->fd = held;
    file->descriptor = DESCRIPTOR_HELD;
  }
}

void file_bytes_settle(struct file_bytes *file, bool expect_reads) {
  if (!file || file->is_settled || file->memory)
    return;
  if (file->head.data)
    file->fingerprint = hash_bytes(file->head.data, MIN(file->head.size, FINGERPRINT_BYTES));
  else
    check_fingerprint(file); // a failure here makes later reads fail
  if (file->fd >= 0)
    settle_descriptor(file, expect_reads);
  window_drop(&file->head);
  window_drop(&file->recent);
  file->is_settled = true;
}
