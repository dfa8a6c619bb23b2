#include "backends/recorder/store/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

static const char temporary_name[] = "unfinished";

void files_list(int fd, void (*visit)(void *context, const char *name), void *context) {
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

int files_enter(int parent_fd, const char *name) {
  if (mkdirat(parent_fd, name, 0700) < 0 && errno != EEXIST)
    return -errno;
  int fd = openat(parent_fd, name,
                  O_RDONLY | O_DIRECTORY | O_CLOEXEC | (parent_fd == AT_FDCWD ? 0 : O_NOFOLLOW));
  return fd < 0 ? -errno : fd;
}

int files_begin(int fd) {
  unlinkat(fd, temporary_name, 0);
  int file_fd = openat(fd, temporary_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  return file_fd < 0 ? -errno : file_fd;
}

int files_end(int fd, int file_fd, const char *name, int result) {
  if (result == 0 && (fdatasync(file_fd) < 0 || renameat(fd, temporary_name, fd, name) < 0))
    result = -errno;
  if (result < 0)
    unlinkat(fd, temporary_name, 0);
  close(file_fd);
  return result;
}

bool files_is_at(int fd, int parent_fd, const char *name) {
  struct stat opened, named;
  return fstat(fd, &opened) == 0 && fstatat(parent_fd, name, &named, 0) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

bool files_has(int parent_fd, const char *name, uint64_t size) {
  struct stat status;
  return fstatat(parent_fd, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
         (uint64_t)status.st_size >= size;
}
