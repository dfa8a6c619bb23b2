#include "modules/locate.h"

#include "base/file.h"
#include "base/text.h"
#include "elf/elf_file.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <linux/openat2.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

// Limit: a target's descriptors searched for a deleted file. Past it: it is not found that way.
#define LIMIT_RESCUE_FDS 128

static const char deleted[] = " (deleted)";

static int open_through_proc(int fd, int flags) {
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  int opened = open(path, flags | O_CLOEXEC);
  return opened < 0 ? -errno : opened;
}

static int copy_of(int fd) {
  int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  return copy < 0 ? -errno : copy;
}

// O_NONBLOCK keeps another process's lease from holding the open.
int locate_reopen(int fd) {
  if (!(fcntl(fd, F_GETFL) & O_PATH))
    return copy_of(fd);
  struct stat status;
  if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode))
    return -ENOEXEC;
  return open_through_proc(fd, O_RDONLY | O_NONBLOCK);
}

static bool is_local(int fd) {
  struct statfs system;
  if (fstatfs(fd, &system) < 0)
    return false;
  switch ((uint32_t)system.f_type) {
  case EXT4_SUPER_MAGIC:
  case XFS_SUPER_MAGIC:
  case BTRFS_SUPER_MAGIC:
  case F2FS_SUPER_MAGIC:
  case SQUASHFS_MAGIC:
  case EROFS_SUPER_MAGIC_V1:
  case TMPFS_MAGIC:
  case RAMFS_MAGIC:
    return true;
  case OVERLAYFS_SUPER_MAGIC:
    // The overlay passes this on to the file's layer, and FUSE and NFS have no extents to tell of.
    return ioctl(fd, FS_IOC_FIEMAP, &(struct fiemap){.fm_length = 1}) == 0;
  default:
    return false;
  }
}

int locate_for_loop(int fd) {
  return is_local(fd) ? copy_of(fd) : open_through_proc(fd, O_PATH);
}

static size_t name_length(const char *path) {
  return strlen(path) - (text_ends_with(path, deleted) ? strlen(deleted) : 0);
}

// One of the two paths may be seen from a root further up.
static bool has_mapped_path(int path_fd, const struct proc_mapping *mapping) {
  char link[32], path[PATH_MAX];
  snprintf(link, sizeof link, "/proc/self/fd/%d", path_fd);
  ssize_t size = readlink(link, path, sizeof path - 1);
  if (size <= 0)
    return false;
  path[size] = 0;
  size_t found = name_length(path), wanted = name_length(mapping->path), both = MIN(found, wanted);
  return memcmp(path + found - both, mapping->path + wanted - both, both) == 0;
}

static bool is_mapped_inode(int path_fd, const struct proc_mapping *mapping) {
  struct stat status;
  if (fstat(path_fd, &status) < 0)
    return false;
  if (status.st_dev == mapping->device)
    return status.st_ino == mapping->inode;
  // These give stat another device than they give a mapping, and overlayfs may put a layer's
  // number in the inode's top bits. Each subvolume or layer has a file with this number.
  struct statfs system;
  return (uint32_t)status.st_ino == (uint32_t)mapping->inode && fstatfs(path_fd, &system) == 0 &&
         (system.f_type == OVERLAYFS_SUPER_MAGIC || system.f_type == BTRFS_SUPER_MAGIC) &&
         has_mapped_path(path_fd, mapping);
}

// A deleted file's inode number is soon given to another.
static bool is_mapped_generation(int fd, const struct proc_mapping *mapping) {
  long generation = 0;
  struct statfs system;
  if (!mapping->generation || fstatfs(fd, &system) < 0 ||
      (system.f_type != EXT4_SUPER_MAGIC && system.f_type != XFS_SUPER_MAGIC &&
       system.f_type != BTRFS_SUPER_MAGIC) ||
      ioctl(fd, FS_IOC_GETVERSION, &generation) < 0)
    return true;
  return (uint32_t)generation == (uint32_t)mapping->generation;
}

// Leaves in `*result` the descriptor, or the most telling failure so far.
static PRINTF_LIKE(3) bool try_path(int *result, const struct proc_mapping *mapping,
                                    const char *format, ...) {
  char path[PATH_MAX + 32];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(path, sizeof path, format, arguments);
  va_end(arguments);

  AUTO_CLOSE int path_fd = open(path, O_PATH | O_CLOEXEC);
  if (path_fd < 0 && (errno == EMFILE || errno == ENFILE))
    *result = -errno;
  if (path_fd < 0 || !is_mapped_inode(path_fd, mapping))
    return false;
  int fd = locate_reopen(path_fd);
  if (fd >= 0 && !is_mapped_generation(fd, mapping)) {
    close(fd);
    return false;
  }
  *result = fd;
  return fd >= 0;
}

int locate_mapped_file(const struct fs_view *view, const struct proc_mapping *mapping, int pin_fd) {
  int result = -ENOENT;
  bool has_name = !text_ends_with(mapping->path, deleted);
  // Where numbers repeat, the agent's own file of that name is only a last resort.
  struct stat pinned;
  if (pin_fd >= 0 && fstat(pin_fd, &pinned) == 0 && pinned.st_dev == mapping->device &&
      try_path(&result, mapping, "/proc/self/fd/%d", pin_fd))
    return result;
  for (size_t i = 0; i < ARRAY_SIZE(view->ids); i++) {
    uint32_t id = view->ids[i];
    // Following a link in map_files needs CAP_CHECKPOINT_RESTORE; the other ways do not.
    if (id && ((has_name && try_path(&result, mapping, "/proc/%u/root%s", id, mapping->path)) ||
               try_path(&result, mapping, "/proc/%u/map_files/%" PRIx64 "-%" PRIx64, id,
                        mapping->start, mapping->end) ||
               try_path(&result, mapping, "/proc/%u/exe", id)))
      return result;
  }
  if ((pin_fd >= 0 && try_path(&result, mapping, "/proc/self/fd/%d", pin_fd)) ||
      try_path(&result, mapping, "%s", mapping->path))
    return result;
  for (size_t i = 0; !has_name && i < 2; i++)
    for (int fd = 0; view->ids[i] && fd < LIMIT_RESCUE_FDS; fd++)
      if (try_path(&result, mapping, "/proc/%u/fd/%d", view->ids[i], fd))
        return result;
  return result;
}

int locate_root(const struct fs_view *view) {
  int fd = -1;
  for (size_t i = 0; fd < 0 && i < ARRAY_SIZE(view->ids); i++) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%u/root", view->ids[i]);
    fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
  }
  if (fd < 0)
    fd = open("/", O_PATH | O_DIRECTORY | O_CLOEXEC);
  return fd < 0 ? -errno : fd;
}

static int open_in_root(int root_fd, const char *path, uint64_t flags) {
  struct open_how how = {.flags = O_PATH | O_CLOEXEC | flags,
                         .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
  long fd = syscall(SYS_openat2, root_fd, path, &how, sizeof how);
  return fd < 0 ? -errno : (int)fd;
}

int locate_folder(int root_fd, const char *path) {
  return open_in_root(root_fd, path, O_DIRECTORY);
}

int locate_file(int root_fd, const char *path, bool follow_links) {
  AUTO_CLOSE int path_fd = open_in_root(root_fd, path, follow_links ? 0 : O_NOFOLLOW);
  return path_fd < 0 ? path_fd : locate_reopen(path_fd);
}

int locate_vdso(void) {
  // The kernel tells only where it starts.
  struct memory_source image =
      memory_source_make((const void *)getauxval(AT_SYSINFO_EHDR), SIZE_MAX);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  if (!image.bytes || elf_file_open_source(&image.source, &elf) < 0)
    return -ENOENT;
  AUTO_CLOSE int fd = memfd_create("vdso", MFD_CLOEXEC);
  if (fd < 0)
    return -errno;
  // The section headers come last.
  int result = file_write_all(fd, image.bytes,
                              elf->header.e_shoff + elf->section_count * sizeof *elf->sections);
  return result < 0 ? result : fd_take(&fd);
}
