#include "symbols/kernel_cache.h"

#include "base/file.h"
#include "base/text.h"
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

// Limit: boots whose symbols the client keeps. Past it: the oldest is deleted.
#define LIMIT_KERNEL_CACHE_FILES 8U

static const char magic[8] = {'s', 'o', 'n', 'd', 'e', 'k', 's', '1'};
static const char prefix[] = "kernel-";

// Followed by the symbols, then the names.
struct header {
  char magic[8];
  uint64_t count, names_size, image_start, image_end;
};

// Under sudo, HOME may be another user's: kernel addresses must not be left or trusted there.
static int open_own_folder(int parent_fd, const char *name, bool create) {
  if (create)
    mkdirat(parent_fd, name, 0700);
  AUTO_CLOSE int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct stat status;
  return fd >= 0 && fstat(fd, &status) == 0 && status.st_uid == geteuid() ? fd_take(&fd) : -1;
}

static int open_cache(const char *boot_id, bool create, char name[static NAME_MAX]) {
  if (!boot_id[0] || boot_id[strspn(boot_id, "0123456789abcdef-")])
    return -1;
  snprintf(name, NAME_MAX, "%s%s", prefix, boot_id);
  const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
  bool has_cache = cache && cache[0] == '/';
  AUTO_CLOSE int home_fd = has_cache || !home ? -1 : open_own_folder(AT_FDCWD, home, false);
  AUTO_CLOSE int cache_fd = open_own_folder(home_fd, has_cache ? cache : ".cache", create);
  return open_own_folder(cache_fd, "sonde", create);
}

bool kernel_cache_load(const char *boot_id, struct kernel_symbols *symbols) {
  char name[NAME_MAX];
  AUTO_CLOSE int folder_fd = open_cache(boot_id, false, name);
  AUTO_CLOSE int fd = folder_fd < 0 ? -1 : openat(folder_fd, name, O_RDONLY | O_CLOEXEC);
  struct header header;
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0 || file_read_at(fd, &header, sizeof header, 0) < 0 ||
      memcmp(header.magic, magic, sizeof magic) != 0 || header.count > LIMIT_KERNEL_SYMBOL_BYTES ||
      header.names_size > LIMIT_KERNEL_SYMBOL_BYTES ||
      (uint64_t)status.st_size !=
          sizeof header + header.count * sizeof *symbols->symbols + header.names_size)
    return false;
  // A cache file is replaced whole and never changed, so mapping it is safe.
  char *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (bytes == MAP_FAILED)
    return false;
  *symbols = (struct kernel_symbols){
      .symbols = (const struct kernel_symbol *)(void *)(bytes + sizeof header),
      .count = header.count,
      .names = bytes + status.st_size - header.names_size,
      .names_size = header.names_size,
      .image_start = header.image_start,
      .image_end = header.image_end,
      .mapping = bytes,
      .mapping_size = (size_t)status.st_size,
  };
  if (bytes[status.st_size - 1] != 0)
    kernel_symbols_free(symbols);
  return symbols->count != 0;
}

static void remove_oldest_if_full(int folder_fd) {
  DIR *folder = fdopendir(openat(folder_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder)
    return;
  char oldest[NAME_MAX + 1] = "";
  time_t oldest_time = 0;
  unsigned count = 0;
  struct stat status;
  for (const struct dirent *entry; (entry = readdir(folder));)
    if (text_starts_with(entry->d_name, prefix) &&
        fstatat(folder_fd, entry->d_name, &status, 0) == 0 &&
        (count++ == 0 || status.st_mtime < oldest_time)) {
      TEXT_COPY(oldest, entry->d_name);
      oldest_time = status.st_mtime;
    }
  closedir(folder);
  if (count > LIMIT_KERNEL_CACHE_FILES)
    unlinkat(folder_fd, oldest, 0);
}

void kernel_cache_store(const char *boot_id, const struct kernel_symbols *symbols) {
  char name[NAME_MAX], temporary[NAME_MAX + 16];
  AUTO_CLOSE int folder_fd = symbols->image_end ? open_cache(boot_id, true, name) : -1;
  if (folder_fd < 0)
    return;
  snprintf(temporary, sizeof temporary, "%s.%d", name, getpid());
  AUTO_CLOSE int fd = openat(folder_fd, temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  struct header header = {"", symbols->count, symbols->names_size, symbols->image_start,
                          symbols->image_end};
  memcpy(header.magic, magic, sizeof magic);
  if (fd < 0 || file_write_all(fd, &header, sizeof header) < 0 ||
      file_write_all(fd, symbols->symbols, symbols->count * sizeof *symbols->symbols) < 0 ||
      file_write_all(fd, symbols->names, symbols->names_size) < 0 ||
      renameat(folder_fd, temporary, folder_fd, name) < 0)
    unlinkat(folder_fd, temporary, 0);
  remove_oldest_if_full(folder_fd);
}
