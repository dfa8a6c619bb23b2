#include "symbols/cache.h"

#include "base/file.h"
#include "base/text.h"
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

// Under sudo, HOME may be another user's: kernel addresses must not be left or trusted there.
static int open_own_folder(int parent_fd, const char *name, bool create) {
  if (create)
    mkdirat(parent_fd, name, 0700);
  AUTO_CLOSE int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct stat status;
  return fd >= 0 && fstat(fd, &status) == 0 && status.st_uid == geteuid() ? fd_take(&fd) : -1;
}

static int open_folder(bool create) {
  const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
  bool has_cache = cache && cache[0] == '/';
  AUTO_CLOSE int home_fd = has_cache || !home ? -1 : open_own_folder(AT_FDCWD, home, false);
  AUTO_CLOSE int cache_fd = open_own_folder(home_fd, has_cache ? cache : ".cache", create);
  AUTO_CLOSE int fd = open_own_folder(cache_fd, "sonde", create);
  struct stat status;
  return fd >= 0 && fstat(fd, &status) == 0 && !(status.st_mode & (S_IWGRP | S_IWOTH))
             ? fd_take(&fd)
             : -1;
}

int cache_open(const char *kind, const char *key, uint64_t *size) {
  char name[NAME_MAX];
  snprintf(name, sizeof name, "%s-%s", kind, key);
  AUTO_CLOSE int folder_fd = open_folder(false);
  AUTO_CLOSE int fd =
      folder_fd < 0 ? -1 : openat(folder_fd, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0 || status.st_uid != geteuid())
    return -1;
  *size = (uint64_t)status.st_size;
  return fd_take(&fd);
}

static bool remove_oldest_if_full(int folder_fd, const char *kind, unsigned most_files) {
  DIR *folder = fdopendir(openat(folder_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder)
    return false;
  char oldest[NAME_MAX + 1] = "";
  time_t oldest_time = 0;
  unsigned count = 0;
  struct stat status;
  for (const struct dirent *entry; (entry = readdir(folder));)
    if (text_starts_with(entry->d_name, kind) &&
        fstatat(folder_fd, entry->d_name, &status, 0) == 0 &&
        (count++ == 0 || status.st_mtime < oldest_time)) {
      TEXT_COPY(oldest, entry->d_name);
      oldest_time = status.st_mtime;
    }
  closedir(folder);
  return count > most_files && unlinkat(folder_fd, oldest, 0) == 0;
}

void cache_store(const char *kind, const char *key, const struct iovec *parts, size_t part_count,
                 unsigned most_files) {
  char name[NAME_MAX], temporary[NAME_MAX + 16];
  uint64_t size = 0;
  for (size_t i = 0; i < part_count; i++)
    size += parts[i].iov_len;
  // A write past this limit would end the client.
  struct rlimit limit;
  bool fits = getrlimit(RLIMIT_FSIZE, &limit) == 0 && size <= limit.rlim_cur;
  AUTO_CLOSE int folder_fd = fits ? open_folder(true) : -1;
  if (folder_fd < 0)
    return;
  snprintf(name, sizeof name, "%s-%s", kind, key);
  snprintf(temporary, sizeof temporary, "%s.%d", name, getpid());
  AUTO_CLOSE int fd = openat(folder_fd, temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  int result = fd;
  for (size_t i = 0; i < part_count && result >= 0; i++)
    result = file_write_all(fd, parts[i].iov_base, parts[i].iov_len);
  if (result < 0 || renameat(folder_fd, temporary, folder_fd, name) < 0)
    unlinkat(folder_fd, temporary, 0);
  while (remove_oldest_if_full(folder_fd, kind, most_files))
    continue;
}
