#include "formats/output.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/magic.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

// Limit: symbolic links from an output's path. Past it: refused.
#define LIMIT_OUTPUT_SYMLINKS 40

enum output_way {
  OUTPUT_STANDARD,
  OUTPUT_STREAM,   // a FIFO, a device, or a descriptor's link such as /dev/stdout
  OUTPUT_IN_PLACE, // a file that is a mount point, which no rename can replace
  OUTPUT_GROWING,  // a file that has been put in place, and is added to
  OUTPUT_REPLACE,
};

struct output_file {
  enum output_way way;
  char *path;
  int fd;                  // to replace: a nameless file, if the file system has those
  int folder;              // to replace: where the file goes, after symbolic links
  char name[NAME_MAX + 1]; // in `folder`
};

static int explain(const struct output_file *file, int code, struct error *error) {
  const char *cure = "choose another path";
  const char *cause = strerror(-code);
  if (code == -ENOENT || code == -ENOTDIR) {
    cause = "its folder does not exist";
    cure = "create the folder or choose another path";
  } else if (code == -EISDIR) {
    cause = "it is a folder";
    cure = "name a file inside it";
  } else if (code == -EACCES || code == -EPERM) {
    cause = "permission denied";
    cure = "choose a file and a folder that you may write to";
  } else if (code == -ENOSPC || code == -EDQUOT) {
    cure = "free some space or choose a path on another disk";
  }
  return ERROR(error, code, "cannot write %s: %s; %s",
               file->way == OUTPUT_STANDARD ? "standard output" : file->path, cause, cure);
}

// Finds the folder and name that the path leads to, even through a dangling link. Returns 1 at a
// link in /proc, whose text is not a path.
static int follow_links(struct output_file *file) {
  char path[PATH_MAX];
  TEXT_COPY(path, file->path);
  for (int links = 0; links <= LIMIT_OUTPUT_SYMLINKS; links++) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    if (!*name)
      return -ENOENT;
    if (strlen(name) > NAME_MAX)
      return -ENAMETOOLONG;
    TEXT_COPY(file->name, name);
    AUTO_CLOSE int base = fd_take(&file->folder);
    file->folder = openat(links ? base : AT_FDCWD, dirname(path), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (file->folder < 0)
      return -errno;
    ssize_t length = readlinkat(file->folder, file->name, path, sizeof path - 1);
    if (length < 0)
      return errno == EINVAL || errno == ENOENT ? 0 : -errno;
    path[length] = 0;
    struct statfs system;
    if (fstatfs(file->folder, &system) == 0 && system.f_type == PROC_SUPER_MAGIC)
      return 1;
  }
  return -ELOOP;
}

struct spare_name {
  char text[48];
};

static struct spare_name spare_name(void) {
  struct spare_name name;
  snprintf(name.text, sizeof name.text, ".sonde-%d-%" PRIx64, getpid(), clock_now_ns());
  return name;
}

// What root saw of other users and of the kernel is for whoever ran sudo, and for no one else.
static void give_to_user(int fd) {
  const char *user = getenv("SUDO_UID"), *group = getenv("SUDO_GID");
  uint64_t uid, gid;
  if (geteuid() == 0 && user && group && text_to_u64(user, UINT32_MAX, &uid) == 0 &&
      text_to_u64(group, UINT32_MAX, &gid) == 0 && fchown(fd, (uid_t)uid, (gid_t)gid) == 0)
    fchmod(fd, 0600);
}

static int create_named(const struct output_file *file, const char *name) {
  int fd = openat(file->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  return fd < 0 ? -errno : fd;
}

static int open_replacement(struct output_file *file) {
  // Only /proc lets an ordinary user give a nameless file its name.
  if (access("/proc/self/fd", F_OK) == 0)
    file->fd = openat(file->folder, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  if (file->fd >= 0) // one byte shows whether the disk is already full
    return pwrite(file->fd, "", 1, 0) < 0 || ftruncate(file->fd, 0) < 0 ? -errno : 0;
  struct spare_name spare = spare_name();
  AUTO_CLOSE int probe = create_named(file, spare.text);
  if (probe < 0)
    return probe;
  return unlinkat(file->folder, spare.text, 0) < 0 ? -errno : 0;
}

static int open_directly(struct output_file *file, enum output_way way, int flags) {
  file->way = way;
  flags |= O_WRONLY | O_NOCTTY | O_CLOEXEC | (way == OUTPUT_STREAM ? O_APPEND : 0);
  file->fd = open(file->path, flags);
  return file->fd < 0 ? -errno : 0;
}

// In a sticky folder such as /tmp, only an owner may replace a file.
static bool is_kept_by_sticky_bit(const struct output_file *file, uid_t owner) {
  struct stat folder;
  uid_t user = geteuid();
  return user != 0 && user != owner && fstat(file->folder, &folder) == 0 &&
         (folder.st_mode & S_ISVTX) && user != folder.st_uid;
}

static int open_path(struct output_file *file) {
  struct statx status;
  bool exists = statx(AT_FDCWD, file->path, 0, STATX_TYPE | STATX_UID, &status) == 0;
  if (!exists && errno != ENOENT)
    return -errno;
  if (exists && !S_ISREG(status.stx_mode)) {
    int result = open_directly(file, OUTPUT_STREAM, O_NONBLOCK);
    bool awaits_reader = result == -ENXIO && S_ISFIFO(status.stx_mode);
    return awaits_reader ? 0 : result;
  }
  int result = follow_links(file);
  if (result)
    return result < 0 ? result : open_directly(file, OUTPUT_STREAM, 0);
  if (exists && (status.stx_attributes & STATX_ATTR_MOUNT_ROOT))
    return open_directly(file, OUTPUT_IN_PLACE, 0);
  if (exists && faccessat(file->folder, file->name, W_OK, AT_EACCESS) < 0)
    return -errno;
  if (exists && is_kept_by_sticky_bit(file, status.stx_uid))
    return -EPERM;
  return open_replacement(file);
}

int output_file_open(const char *path, struct output_file **file, struct error *error) {
  *file = NULL;
  if (!*path)
    return ERROR(error, -EINVAL, "the output's path is empty; name a file");
  struct output_file *opened = malloc(sizeof *opened);
  if (!opened)
    return ERROR(error, -ENOMEM, "out of memory");
  *opened =
      (struct output_file){.way = OUTPUT_REPLACE, .path = strdup(path), .fd = -1, .folder = -1};
  int result = 0;
  if (!opened->path)
    result = ERROR(error, -ENOMEM, "out of memory");
  else if (strcmp(path, "-") == 0)
    opened->way = OUTPUT_STANDARD;
  else if ((result = open_path(opened)) < 0)
    explain(opened, result, error);
  if (result < 0)
    output_file_free(opened);
  else
    *file = opened;
  return result;
}

// Gives `fd` the owner and mode of the file that it is to replace.
static void inherit_attributes(const struct output_file *file, int fd) {
  struct stat old;
  if (fstatat(file->folder, file->name, &old, 0) == 0) {
    // Neither is possible for every user on every file system, and the profile matters more.
    UNUSED int ignored = fchown(fd, old.st_uid, old.st_gid);
    fchmod(fd, old.st_mode & 0777);
  } else {
    give_to_user(fd);
  }
}

static int fill(const struct output_file *file, int fd, const void *data, size_t size) {
  inherit_attributes(file, fd);
  int result = file_write_all(fd, data, size);
  // Some file systems report a full disk no sooner than this.
  return result == 0 && fdatasync(fd) < 0 && errno != EINVAL ? -errno : result;
}

static int link_nameless(const struct output_file *file, int fd, const char *name) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return linkat(AT_FDCWD, link, file->folder, name, AT_SYMLINK_FOLLOW) < 0 ? -errno : 0;
}

// With the nameless file, or if that is -1 with a new one that holds `data`.
static int replace_by_rename(const struct output_file *file, int nameless_fd, const void *data,
                             size_t size) {
  // A signal must not end the process while the spare name exists.
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &before);
  struct spare_name spare = spare_name();
  AUTO_CLOSE int fd = nameless_fd < 0 ? create_named(file, spare.text) : -1;
  int result = nameless_fd < 0 ? MIN(fd, 0) : link_nameless(file, nameless_fd, spare.text);
  bool has_spare = result == 0;
  if (fd >= 0)
    result = fill(file, fd, data, size);
  if (result == 0 && renameat(file->folder, spare.text, file->folder, file->name) < 0)
    result = -errno;
  if (result < 0 && has_spare)
    unlinkat(file->folder, spare.text, 0);
  sigprocmask(SIG_SETMASK, &before, NULL);
  return result;
}

static bool link_in_place(const struct output_file *file, int fd) {
  return link_nameless(file, fd, file->name) == 0 || replace_by_rename(file, fd, NULL, 0) == 0;
}

static int replace(const struct output_file *file, const void *data, size_t size) {
  if (file->fd >= 0) {
    int result = fill(file, file->fd, data, size);
    if (result < 0 || link_in_place(file, file->fd))
      return result;
  }
  return replace_by_rename(file, -1, data, size);
}

bool output_file_commit_nameless(struct output_file *file, int fd) {
  if (file->way != OUTPUT_REPLACE)
    return false;
  inherit_attributes(file, fd);
  return link_in_place(file, fd);
}

static int write_contents(struct output_file *file, const void *data, size_t size) {
  int result = 0;
  switch (file->way) {
  case OUTPUT_STANDARD:
    fflush(stdout);
    result = file_write_all(STDOUT_FILENO, data, size);
    return result == -EPIPE ? 0 : result; // `head` has seen enough
  case OUTPUT_STREAM:
    if (file->fd < 0)
      result = open_directly(file, OUTPUT_STREAM, 0);
    return result < 0 ? result : file_write_all(file->fd, data, size);
  case OUTPUT_IN_PLACE:
    // With the space reserved first, a full disk leaves the old contents.
    if (size && fallocate(file->fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)size) < 0 && errno != EOPNOTSUPP)
      return -errno;
    result = file_write_all(file->fd, data, size);
    return result == 0 && ftruncate(file->fd, (off_t)size) < 0 ? -errno : result;
  case OUTPUT_GROWING:
    return file_write_all(file->fd, data, size);
  case OUTPUT_REPLACE:
    break;
  }
  return replace(file, data, size);
}

int output_file_append(struct output_file *file, const void *data, size_t size,
                       struct error *error) {
  int result = write_contents(file, data, size);
  if (result == 0 && file->way == OUTPUT_REPLACE) {
    fd_close(&file->fd);
    file->fd = openat(file->folder, file->name, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC);
    result = file->fd < 0 ? -errno : 0;
  }
  if (file->way == OUTPUT_REPLACE || file->way == OUTPUT_IN_PLACE)
    file->way = OUTPUT_GROWING;
  return result < 0 ? explain(file, result, error) : 0;
}

int output_file_commit(struct output_file *file, const void *data, size_t size,
                       struct error *error) {
  int result = write_contents(file, data, size);
  if (result == 0 && file->way == OUTPUT_GROWING && fdatasync(file->fd) < 0 && errno != EINVAL)
    result = -errno;
  fd_close(&file->fd);
  return result < 0 ? explain(file, result, error) : 0;
}

void output_file_free(struct output_file *file) {
  if (!file)
    return;
  fd_close(&file->fd);
  fd_close(&file->folder);
  free(file->path);
  free(file);
}
