// The file system: a flat list of stored paths, behind which machine.c generates the rest.
#include "fuzz/protocol/kernel/kernel.h"

#include "base/clock.h"
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/uio.h>

static struct node *stored;
static uint64_t last_inode;

static bool is_within(const char *path, const char *folder) {
  size_t length = strlen(folder);
  return strncmp(path, folder, length) == 0 && strcspn(path + length, "/") == 0;
}

static struct node *node_new(const char *path) {
  struct node *node = zeroed(sizeof *node);
  *node = (struct node){.references = 1, .inode = 1000 + ++last_inode, .modified_ns = NS_PER_S};
  node->path = strdup(path);
  return node;
}

void node_unref(struct node *node) {
  if (!node || --node->references)
    return;
  bytes_free(&node->content);
  free(node->path);
  free(node);
}

struct node *node_store(const char *path, const char *text) {
  struct node *node = node_new(path);
  node->is_folder = !text;
  node->is_stored = node->is_named = true;
  if (text)
    bytes_append(&node->content, text, strlen(text));
  node->next = stored;
  return stored = node;
}

struct node *node_find(const char *path) {
  struct node *node = stored;
  while (node && !is_same_path(node->path, path))
    node = node->next;
  return node;
}

static void node_unlink(struct node *node) {
  struct node **link = &stored;
  while (*link != node)
    link = &(*link)->next;
  *link = node->next;
  node->is_named = false;
  node_unref(node);
}

size_t nodes_below(const char *path) {
  size_t count = 0;
  for (const struct node *node = stored; node; node = node->next)
    count += is_within(node->path, path) && strcmp(node->path, path) != 0;
  return count;
}

void nodes_free(void) {
  while (stored)
    node_unlink(stored);
  last_inode = 0;
}

// Gives an absolute path with no dots and no link to a process's root. The root itself is "".
static bool path_resolve(int folder, const char *path, char out[static PATH_MAX]) {
  size_t length = 0;
  if (path[0] != '/' && folder != AT_FDCWD) {
    const struct file *file = fd_file(folder);
    if (!file || !file->node)
      return !refuse(file ? ENOTDIR : EBADF);
    length = (size_t)snprintf(out, PATH_MAX, "%s", file->node->path);
  }
  out[length] = 0;
  for (size_t size; *(path += strspn(path, "/")); path += size) {
    size = strcspn(path, "/");
    if (length + size + 2 > PATH_MAX)
      return !refuse(ENAMETOOLONG);
    if (size == 2 && memcmp(path, "..", 2) == 0)
      length = length ? (size_t)(strrchr(out, '/') - out) : 0;
    else if (size == 4 && memcmp(path, "root", 4) == 0 && is_within(out, "/proc"))
      length = 0;
    else if (size != 1 || path[0] != '.')
      length += (size_t)snprintf(out + length, size + 2, "/%.*s", (int)size, path);
    out[length] = 0;
  }
  return true;
}

static const char *after(const char *path, const char *prefix) {
  return strncmp(path, prefix, strlen(prefix)) == 0 ? path + strlen(prefix) : NULL;
}

static struct node *node_open(const char *path) {
  const char *own_fd = after(path, "/proc/self/fd/");
  const struct file *file =
      own_fd ? kernel.current->fds[strtoul(own_fd, NULL, 10) % MAX_FDS] : NULL;
  struct node *node = file ? file->node : node_find(path);
  if (node) {
    node->references++;
    return node;
  }
  node = node_new(path);
  node->is_named = true;
  if (machine_generate(node))
    return node;
  node_unref(node);
  errno = ENOENT;
  return NULL;
}

static bool may_create(char *path) {
  REQUIRE(is_within(path, "/state") || is_within(path, TRACEFS_PATH "/instances"),
          "the agent tried to create %s", path);
  char *slash = strrchr(path, '/');
  *slash = 0;
  bool has_folder = node_find(path);
  *slash = '/';
  return has_folder || !refuse(ENOENT);
}

static struct file *file_for(struct node *node, int flags) {
  struct file *file = file_new(FILE_NODE, flags);
  const char *name = strrchr(node->path, '/'), *id = after(node->path, "/proc/");
  if (id && strcmp(name, "/mem") == 0) {
    file->kind = FILE_MEMORY;
    const struct task *task = task_find((int)strtol(id, NULL, 10));
    file->task = task ? task->leader : kernel.agent;
    file->execs = file->task->execs;
    node_unref(node);
  } else if (name && strcmp(name, "/trace_pipe_raw") == 0) {
    file->kind = FILE_TRACE_PAGES;
    file->pages_read = kernel.trace_pages;
    node_unref(node);
  } else {
    file->node = node;
  }
  return file;
}

int path_open(int folder, const char *path, int flags) {
  char full[PATH_MAX];
  if (!path_resolve(folder, path, full) || call_fails())
    return -1;
  if (flags & O_CREAT) {
    bool exists = node_find(full);
    if (exists ? flags & O_EXCL && refuse(EEXIST) : !may_create(full))
      return -1;
    if (!exists)
      node_store(full, "");
  }
  struct node *node = node_open(full);
  if (!node)
    return -1;
  if (flags & O_DIRECTORY && !node->is_folder) {
    node_unref(node);
    return refuse(ENOTDIR);
  }
  if (flags & O_TRUNC)
    bytes_resize(&node->content, 0);
  return fd_install(file_for(node, flags));
}

STAND_IN(int, open64, const char *path, int flags, ...) {
  return path_open(AT_FDCWD, path, flags);
}

STAND_IN(int, openat64, int folder, const char *path, int flags, ...) {
  return path_open(folder, path, flags);
}

STAND_IN(int, memfd_create, const char *name UNUSED, unsigned flags UNUSED) {
  return call_fails() ? -1 : fd_install(file_for(node_new("/memfd"), O_RDWR));
}

static void node_describe(const struct node *node, struct stat64 *status) {
  *status = (struct stat64){.st_dev = is_within(node->path, "/sys/fs/cgroup") ? KERNEL_DEVICE + 1
                                                                              : KERNEL_DEVICE,
                            .st_ino = node->inode,
                            .st_nlink = node->is_named,
                            .st_mode = node->is_folder ? S_IFDIR | 0700 : S_IFREG | 0600,
                            .st_uid = kernel.is_privileged ? 0 : 1000,
                            .st_size = (off_t)node->content.size,
                            .st_blocks = (blkcnt_t)(node->content.size + 511) / 512,
                            .st_mtim.tv_sec = (time_t)(node->modified_ns / NS_PER_S)};
}

STAND_IN(int, fstat64, int fd, struct stat64 *status) {
  const struct file *file = fd_file(fd);
  if (file && file->node)
    node_describe(file->node, status);
  else if (file)
    *status = (struct stat64){.st_mode = file->kind == FILE_SOCKET ? S_IFSOCK : S_IFIFO};
  return file ? 0 : -1;
}

int file_describe(int fd, struct statx *status) {
  struct stat64 old;
  if (fake_fstat64(fd, &old) < 0)
    return -1;
  *status = (struct statx){.stx_dev_minor = (uint32_t)old.st_dev,
                           .stx_ino = old.st_ino,
                           .stx_nlink = (uint32_t)old.st_nlink,
                           .stx_mode = (uint16_t)old.st_mode,
                           .stx_uid = old.st_uid,
                           .stx_size = (uint64_t)old.st_size,
                           .stx_mtime.tv_sec = old.st_mtim.tv_sec};
  return 0;
}

// The script's shuffle also decides how a target's files behave, so that each way to read is taken.
enum {
  FILES_ARE_REMOTE = 1 << 5,
  FILES_LACK_NOWAIT = 1 << 6,
  FILES_ARE_COLD = 1 << 7,
};

__typeof__(pread64) fake_pread64;

ssize_t file_read_cached(int fd, const struct iovec *out, int64_t offset) {
  const struct file *file = fd_file(fd);
  REQUIRE(!file || !(file->flags & O_PATH), "the agent read a remote file");
  if (kernel.shuffle & (FILES_LACK_NOWAIT | FILES_ARE_COLD))
    return refuse(kernel.shuffle & FILES_LACK_NOWAIT ? EOPNOTSUPP : EAGAIN);
  return fake_pread64(fd, out->iov_base, out->iov_len, offset);
}

STAND_IN(int, mincore, void *start UNUSED, size_t size, unsigned char *states) {
  memset(states, !(kernel.shuffle & FILES_ARE_COLD), size / PAGE_BYTES);
  return 0;
}

STAND_IN(int, fstatat64, int folder, const char *path, struct stat64 *status, int flags UNUSED) {
  char full[PATH_MAX];
  struct node *node = path_resolve(folder, path, full) ? node_open(full) : NULL;
  if (!node)
    return -1;
  node_describe(node, status);
  node_unref(node);
  return 0;
}

STAND_IN(int, stat64, const char *path, struct stat64 *status) {
  return fake_fstatat64(AT_FDCWD, path, status, 0);
}

STAND_IN(int, faccessat, int folder, const char *path, int mode UNUSED, int flags UNUSED) {
  return call_fails() ? -1 : fake_fstatat64(folder, path, &(struct stat64){0}, 0);
}

STAND_IN(int, access, const char *path, int mode) {
  return fake_faccessat(AT_FDCWD, path, mode, 0);
}

STAND_IN(int, utimensat, int folder, const char *path, const struct timespec times[2] UNUSED,
         int flags UNUSED) {
  return fake_faccessat(folder, path, F_OK, 0);
}

STAND_IN(int, fstatfs64, int fd, struct statfs64 *system) {
  const struct file *file = fd_file(fd);
  const char *path = file && file->node ? file->node->path : "";
  *system = (struct statfs64){.f_type = is_within(path, TRACEFS_PATH)       ? TRACEFS_MAGIC
                                        : is_within(path, "/sys/fs/cgroup") ? CGROUP2_SUPER_MAGIC
                                                                            : TMPFS_MAGIC};
  if (strcmp(path, PROGRAM_PATH) == 0 && kernel.shuffle & FILES_ARE_REMOTE)
    system->f_type = FUSE_SUPER_MAGIC;
  return file ? 0 : -1;
}

STAND_IN(ssize_t, readlinkat, int folder UNUSED, const char *path, char *out, size_t size) {
  const char *target = strcmp(path, "/proc/self/exe") == 0 ? "/bin/sonded" : NULL;
  const char *own_fd = after(path, "/proc/self/fd/");
  const struct file *file = own_fd ? fd_file((int)strtol(own_fd, NULL, 10)) : NULL;
  if (file && file->node)
    target = file->node->path;
  if (!target)
    return refuse(ENOENT);
  size = MIN(size, strlen(target));
  memcpy(out, target, size);
  return (ssize_t)size;
}

STAND_IN(ssize_t, readlink, const char *path, char *out, size_t size) {
  return fake_readlinkat(AT_FDCWD, path, out, size);
}

STAND_IN(int, mkdirat, int folder, const char *path, mode_t mode UNUSED) {
  char full[PATH_MAX];
  if (!path_resolve(folder, path, full) || (node_find(full) && refuse(EEXIST)) || call_fails() ||
      !may_create(full))
    return -1;
  node_store(full, NULL);
  return 0;
}

STAND_IN(int, unlinkat, int folder, const char *path, int flags UNUSED) {
  char full[PATH_MAX];
  if (!path_resolve(folder, path, full) || call_fails())
    return -1;
  struct node *node = node_find(full);
  if (!node || nodes_below(full))
    return refuse(node ? ENOTEMPTY : ENOENT);
  node_unlink(node);
  return 0;
}

STAND_IN(int, renameat, int old_folder, const char *old_path, int folder, const char *path) {
  char from[PATH_MAX], to[PATH_MAX];
  if (!path_resolve(old_folder, old_path, from) || !path_resolve(folder, path, to) ||
      call_fails() || !may_create(to))
    return -1;
  struct node *node = node_find(from), *replaced = node_find(to);
  if (!node)
    return refuse(ENOENT);
  if (replaced && replaced != node)
    node_unlink(replaced);
  free(node->path);
  node->path = strdup(to);
  return 0;
}

// A stored folder is listed from its newest entry down, and the offset is the last inode given.
static bool folder_next(struct file *file, struct dirent64 *entry) {
  const struct node *folder = file->node;
  *entry = (struct dirent64){.d_reclen = sizeof *entry, .d_type = DT_DIR};
  if (!folder->is_stored) {
    if (file->offset >= folder->content.size)
      return false;
    const char *name = (const char *)folder->content.data + file->offset;
    size_t length = strcspn(name, "\n");
    memcpy(entry->d_name, name, length);
    file->offset += length + 1;
    return true;
  }
  for (const struct node *node = stored; node; node = node->next) {
    const char *rest = after(node->path, folder->path);
    if (!rest || rest[0] != '/' || strchr(rest + 1, '/') ||
        (file->offset && node->inode >= file->offset))
      continue;
    file->offset = node->inode;
    entry->d_type = node->is_folder ? DT_DIR : DT_REG;
    snprintf(entry->d_name, sizeof entry->d_name, "%s", rest + 1);
    return true;
  }
  return false;
}

STAND_IN(ssize_t, getdents64, int fd, void *out, size_t size) {
  struct file *file = fd_file(fd);
  struct dirent64 entry;
  if (!file || size < sizeof entry)
    return refuse(EINVAL);
  if (!folder_next(file, &entry))
    return 0;
  memcpy(out, &entry, sizeof entry);
  return sizeof entry;
}

struct __dirstream {
  int fd;
  struct dirent64 entry;
};

__typeof__(malloc) fake_malloc;
__typeof__(free) fake_free;
__typeof__(close) fake_close;

STAND_IN(DIR *, fdopendir, int fd) {
  DIR *listing = fd_file(fd) ? fake_malloc(sizeof *listing) : NULL;
  if (listing)
    listing->fd = fd;
  return listing;
}

STAND_IN(DIR *, opendir, const char *path) {
  int fd = path_open(AT_FDCWD, path, O_RDONLY | O_DIRECTORY);
  DIR *listing = fd < 0 ? NULL : fake_fdopendir(fd);
  if (fd >= 0 && !listing)
    fake_close(fd);
  return listing;
}

STAND_IN(struct dirent64 *, readdir64, DIR *listing) {
  return folder_next(fd_file(listing->fd), &listing->entry) ? &listing->entry : NULL;
}

STAND_IN(int, dirfd, DIR *listing) {
  return listing->fd;
}

STAND_IN(int, closedir, DIR *listing) {
  fake_close(listing->fd);
  fake_free(listing);
  return 0;
}

// The handle is a flag that says whether the one mount has been read.
STAND_IN(FILE *, setmntent, const char *path UNUSED, const char *mode UNUSED) {
  bool *is_read = fake_malloc(sizeof *is_read);
  if (is_read)
    *is_read = false;
  return (FILE *)(void *)is_read;
}

STAND_IN(struct mntent *, getmntent, FILE *mounts) {
  static char type[] = "cgroup2", folder[] = "/sys/fs/cgroup", options[] = "rw";
  static struct mntent entry = {type, folder, type, options};
  bool *is_read = (bool *)mounts, was_read = *is_read;
  *is_read = true;
  return was_read ? NULL : &entry;
}

STAND_IN(int, endmntent, FILE *mounts) {
  fake_free(mounts);
  return 1;
}
