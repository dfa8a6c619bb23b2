#include "backends/trace/tracefs.h"

#include "base/file.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>

// Limit: one text file of tracefs or of a cgroup. Past it: reading it fails.
#define LIMIT_TRACE_FILE_BYTES (16 * MIB)

#define INSTANCE_NAME "sonde-%016" PRIx64
#define FIRST_PID_NAMESPACE_INODE 0xEFFFFFFCU

enum {
  PAGES_PER_READ = 16,
  // A child that the agent has just forked holds copies of its descriptors for a moment.
  REMOVE_ATTEMPTS = 200,
  REMOVE_PAUSE_US = 10000,
};

static int mount_privately(void) {
  AUTO_CLOSE int context = fsopen("tracefs", FSOPEN_CLOEXEC);
  if (context < 0 || fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
    return -errno;
  int root = fsmount(context, FSMOUNT_CLOEXEC, 0);
  return root < 0 ? -errno : root;
}

int tracefs_open(struct error *error) {
  AUTO_CLOSE int root = open("/sys/kernel/tracing", O_PATH | O_DIRECTORY | O_CLOEXEC);
  struct statfs kind;
  if (root >= 0 && fstatfs(root, &kind) == 0 && kind.f_type == TRACEFS_MAGIC &&
      faccessat(root, "instances", R_OK | W_OK | X_OK, AT_EACCESS) == 0)
    return fd_take(&root);
  int result = mount_privately();
  if (result == -ENODEV)
    return ERROR(error, -EOPNOTSUPP,
                 "this kernel has no tracefs; use one built with CONFIG_EVENT_TRACING");
  if (result < 0)
    return ERROR(error, result,
                 "the agent may not use tracefs (%s); run it as root, or mount tracefs on "
                 "/sys/kernel/tracing and give its user write access",
                 strerror(-result));
  return result;
}

static struct flock lock_of(uint64_t id, short type) {
  return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)id, .l_len = 1};
}

static bool is_abandoned(int instances, const char *name) {
  const char *dash = strchr(name, '-');
  uint64_t id = dash ? strtoull(dash + 1, NULL, 16) : 0;
  char ours[32];
  snprintf(ours, sizeof ours, INSTANCE_NAME, id);
  struct flock lock = lock_of(id, F_WRLCK);
  return strcmp(name, ours) == 0 && fcntl(instances, F_OFD_GETLK, &lock) == 0 &&
         lock.l_type == F_UNLCK;
}

void tracefs_sweep(int root) {
  AUTO_CLOSE int instances = tracefs_open_file(root, O_RDONLY | O_DIRECTORY, "instances");
  DIR *listing = instances < 0 ? NULL : fdopendir(instances);
  if (!listing)
    return;
  int fd = fd_take(&instances);
  for (const struct dirent *entry; (entry = readdir(listing));)
    if (is_abandoned(fd, entry->d_name))
      unlinkat(fd, entry->d_name, AT_REMOVEDIR);
  closedir(listing);
}

int instance_create(int root, struct instance *instance, struct error *error) {
  uint64_t id = 0;
  AUTO_CLOSE int instances = openat(root, "instances", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  bool is_made = instances >= 0 && getrandom(&id, sizeof id, GRND_INSECURE) == sizeof id;
  id >>= 2; // it has to be a valid offset
  snprintf(instance->name, sizeof instance->name, INSTANCE_NAME, id);
  struct flock lock = lock_of(id, F_RDLCK);
  if (!is_made || fcntl(instances, F_OFD_SETLK, &lock) < 0 ||
      mkdirat(instances, instance->name, 0700) < 0)
    return ERROR(error, -errno, "cannot make a tracefs instance: %m%s",
                 errno == EPERM ? "; is the kernel in lockdown?" : "");
  instance->lock_fd = fd_take(&instances);
  instance->fd = openat(instance->lock_fd, instance->name, O_PATH | O_DIRECTORY | O_CLOEXEC);
  return instance->fd < 0 ? ERROR(error, -errno, "cannot open a tracefs instance: %m") : 0;
}

int instance_remove(struct instance *instance, struct error *error) {
  fd_close(&instance->fd);
  AUTO_CLOSE int instances = fd_take(&instance->lock_fd);
  for (int attempt = 1; instances >= 0 && unlinkat(instances, instance->name, AT_REMOVEDIR) < 0;
       attempt++) {
    if (errno != EBUSY || attempt == REMOVE_ATTEMPTS)
      return ERROR(error, -errno,
                   "cannot remove the tracefs instance %s: %m; the next agent will try again",
                   instance->name);
    usleep(REMOVE_PAUSE_US);
  }
  return 0;
}

__attribute__((format(printf, 3, 0))) static int open_path(int folder, int flags,
                                                           const char *format, va_list arguments) {
  char path[PATH_MAX];
  vsnprintf(path, sizeof path, format, arguments);
  int fd = openat(folder, path, flags | O_CLOEXEC);
  return fd < 0 ? -errno : fd;
}

int tracefs_open_file(int folder, int flags, const char *path_format, ...) {
  va_list arguments;
  va_start(arguments, path_format);
  int fd = open_path(folder, flags, path_format, arguments);
  va_end(arguments);
  return fd;
}

// Without O_TRUNC, which would clear a list that is being added to.
int tracefs_write(int folder, const char *text, const char *path_format, ...) {
  va_list arguments;
  va_start(arguments, path_format);
  AUTO_CLOSE int fd = open_path(folder, O_WRONLY, path_format, arguments);
  va_end(arguments);
  return fd < 0 ? fd : file_write_all(fd, text, strlen(text));
}

int tracefs_read(int folder, struct buffer *out, const char *path_format, ...) {
  va_list arguments;
  va_start(arguments, path_format);
  AUTO_CLOSE int fd = open_path(folder, O_RDONLY, path_format, arguments);
  va_end(arguments);
  buffer_clear(out);
  return fd < 0 ? fd : file_read_all(fd, out, LIMIT_TRACE_FILE_BYTES);
}

// The file gives one page for each read, and the kernel makes one read for each vector.
ssize_t tracefs_read_pages(int fd, uint8_t *pages, size_t page_bytes, size_t count) {
  struct iovec vectors[PAGES_PER_READ];
  count = MIN(count, ARRAY_SIZE(vectors));
  for (size_t i = 0; i < count; i++)
    vectors[i] = (struct iovec){pages + i * page_bytes, page_bytes};
  ssize_t got = TEMP_FAILURE_RETRY(readv(fd, vectors, (int)count));
  // ENODEV is a CPU that has never been online.
  if (got < 0)
    return errno == EAGAIN || errno == ENODEV ? 0 : -errno;
  return (size_t)got % page_bytes ? -EPROTO : got / (ssize_t)page_bytes;
}

bool tracefs_shares_our_pids(void) {
  struct stat status;
  // A kernel without pid namespaces has no such file.
  return stat("/proc/self/ns/pid", &status) < 0 || status.st_ino == FIRST_PID_NAMESPACE_INODE;
}
