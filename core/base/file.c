#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>

ssize_t file_read_text(char *out, size_t out_size, const char *path_format, ...) {
  char path[PATH_MAX];
  va_list arguments;
  va_start(arguments, path_format);
  vsnprintf(path, sizeof path, path_format, arguments);
  va_end(arguments);

  out[0] = 0;
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
  if (fd < 0)
    return -errno;
  size_t length = 0;
  while (length < out_size - 1) {
    ssize_t got = TEMP_FAILURE_RETRY(read(fd, out + length, out_size - 1 - length));
    if (got < 0)
      return -errno;
    if (got == 0)
      break;
    length += (size_t)got;
    out[length] = 0;
  }
  return (ssize_t)length;
}

int file_read_all(int fd, struct buffer *out, size_t limit) {
  for (size_t total = 0; total <= limit;) {
    uint8_t *room = buffer_reserve(out, 64 * KIB);
    if (!room)
      return -ENOMEM;
    ssize_t got = TEMP_FAILURE_RETRY(read(fd, room, 64 * KIB));
    if (got <= 0)
      return got < 0 ? -errno : 0;
    out->size += (size_t)got;
    total += (size_t)got;
  }
  return -EFBIG;
}

int file_read_at(int fd, void *out, size_t size, uint64_t offset) {
  if (offset > (uint64_t)INT64_MAX - size)
    return -ENODATA;
  for (size_t done = 0; done < size;) {
    ssize_t got =
        TEMP_FAILURE_RETRY(pread(fd, (char *)out + done, size - done, (off_t)(offset + done)));
    if (got <= 0)
      return got < 0 ? -errno : -ENODATA;
    done += (size_t)got;
  }
  return 0;
}

int file_write_all(int fd, const void *data, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t put = write(fd, (const char *)data + done, size - done);
    if (put >= 0)
      done += (size_t)put;
    else if (errno == EAGAIN) // whoever shares the descriptor made it non-blocking
      poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
    else if (errno != EINTR)
      return -errno;
  }
  return 0;
}

int file_open_cached(const char *path) {
  enum {
    ONLY_IF_CACHED = 0x20 // RESOLVE_CACHED, which older headers lack
  };
  struct open_how how = {.flags = O_PATH | O_CLOEXEC,
                         .resolve = ONLY_IF_CACHED | RESOLVE_NO_MAGICLINKS};
  long fd = syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
  return fd < 0 ? -errno : (int)fd;
}

const char *boot_id(void) {
  static char id[sizeof "01234567-0123-0123-0123-0123456789ab"];
  if (!id[0])
    file_read_text(id, sizeof id, "/proc/sys/kernel/random/boot_id");
  return id;
}
