#include "process/cgroup.h"

#include "base/file.h"
#include "base/text.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/vfs.h>

// Limit: slices searched for a unit. Past it: it is not found; give its cgroup.
#define LIMIT_UNIT_SEARCH_FOLDERS 512U

struct cgroup_name {
  unsigned references;
  char text[];
};

struct cgroup_name *cgroup_name_ref(struct cgroup_name *name) {
  if (name)
    name->references++;
  return name;
}

void cgroup_name_unref(struct cgroup_name *name) {
  if (name && !--name->references)
    free(name);
}

const char *cgroup_name_text(const struct cgroup_name *name) {
  return name ? name->text : "";
}

// Lines are ID:CONTROLLERS:PATH. Where version 1 is in use, the unified hierarchy may be just a
// root.
const char *cgroup_path_parse(char *text) {
  const char *best = "";
  for (char *line; (line = strsep(&text, "\n")) && text;) {
    char *controllers = strchr(line, ':'),
         *path = controllers ? strchr(controllers + 1, ':') : NULL;
    if (!path || path[1] != '/' || !path[2])
      continue;
    path++;
    if (text_ends_with(path, " (deleted)"))
      path[strlen(path) - strlen(" (deleted)")] = 0;
    if (text_starts_with(controllers, "::"))
      return path;
    if (text_starts_with(controllers, ":name=systemd:") ||
        (!best[0] && text_starts_with(controllers, ":perf_event:")))
      best = path;
  }
  return best;
}

void cgroup_name_read(uint32_t pid, struct cgroup_name **name) {
  char text[2 * PATH_MAX];
  if (file_read_text(text, sizeof text, "/proc/%u/cgroup", pid) <= 0)
    return;
  const char *path = cgroup_path_parse(text);
  if (strcmp(path, cgroup_name_text(*name)) == 0)
    return;
  cgroup_name_unref(*name);
  size_t size = strlen(path) + 1;
  *name = path[0] ? malloc(sizeof **name + size) : NULL;
  if (*name) {
    (*name)->references = 1;
    memcpy((*name)->text, path, size);
  }
}

static int cgroup_open_at(const char *mount, const char *path) {
  char full[2 * PATH_MAX];
  snprintf(full, sizeof full, "%s%s%s", mount, mount[0] ? "/" : "", path);
  AUTO_CLOSE int fd = open(full, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct statfs kind;
  if (fd < 0 || fstatfs(fd, &kind) < 0 ||
      (kind.f_type != CGROUP2_SUPER_MAGIC && kind.f_type != CGROUP_SUPER_MAGIC))
    return -1;
  return fd_take(&fd);
}

// perf events follow the version 1 hierarchy that has their controller, if there is one.
static void cgroup_find_mount(char *mount, size_t mount_size) {
  FILE *mounts = setmntent("/proc/self/mounts", "re");
  for (const struct mntent *entry; mounts && (entry = getmntent(mounts));) {
    bool is_controller = strcmp(entry->mnt_type, "cgroup") == 0 && hasmntopt(entry, "perf_event");
    if (is_controller || (!mount[0] && strcmp(entry->mnt_type, "cgroup2") == 0))
      text_copy(mount, mount_size, entry->mnt_dir);
  }
  if (mounts)
    endmntent(mounts);
}

int cgroup_open(const char *path, struct error *error) {
  char mount[PATH_MAX] = "";
  int fd = path[0] == '/' ? cgroup_open_at("", path) : -1;
  if (fd < 0) {
    cgroup_find_mount(mount, sizeof mount);
    fd = mount[0] ? cgroup_open_at(mount, path) : -1;
  }
  if (fd < 0)
    return ERROR(error, -ENOENT,
                 "there is no cgroup '%s' below %s; /proc/PID/cgroup gives a process's cgroup",
                 path, mount[0] ? mount : "any mount");
  return fd;
}

static int open_folder(int parent_fd, const char *name) {
  return openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

// Units lie only in slices and in a user's service manager.
static int find_unit(int parent_fd, const char *name, const char *unit, unsigned *folders_left) {
  AUTO_CLOSE int fd = *folders_left ? open_folder(parent_fd, name) : -1;
  if (fd < 0)
    return -1;
  --*folders_left;
  int found = open_folder(fd, unit);
  DIR *folder = found < 0 ? fdopendir(fd) : NULL;
  if (!folder)
    return found;
  fd_take(&fd);
  for (const struct dirent *entry; found < 0 && (entry = readdir(folder));)
    if (text_ends_with(entry->d_name, ".slice") || text_starts_with(entry->d_name, "user@"))
      found = find_unit(dirfd(folder), entry->d_name, unit, folders_left);
  closedir(folder);
  return found;
}

int cgroup_open_unit(const char *unit, struct error *error) {
  static const char *const kinds[] = {".service", ".scope", ".slice", ".socket", ".mount", ".swap"};
  bool has_kind = false;
  for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
    has_kind |= text_ends_with(unit, kinds[i]);
  char name[NAME_MAX + 1], mount[PATH_MAX] = "";
  if (strchr(unit, '/') ||
      snprintf(name, sizeof name, "%s%s", unit, has_kind ? "" : kinds[0]) >= (int)sizeof name)
    return ERROR(error, -EINVAL, "'%s' is not the name of a unit; for a path, use --cgroup", unit);
  cgroup_find_mount(mount, sizeof mount);
  AUTO_CLOSE int root_fd = mount[0] ? cgroup_open_at(mount, "") : -1;
  unsigned folders_left = LIMIT_UNIT_SEARCH_FOLDERS;
  // The system's unit comes before a user's of the same name.
  int fd = find_unit(root_fd, "system.slice", name, &folders_left);
  if (fd < 0)
    fd = find_unit(root_fd, ".", name, &folders_left);
  if (fd < 0)
    return ERROR(error, -ENOENT, "no unit %s is running on the agent's machine%s", name,
                 folders_left ? "; `systemctl list-units` lists them"
                              : ", in the slices that were searched; give its path with --cgroup");
  return fd;
}

bool cgroup_is_removed(int fd) {
  return faccessat(fd, "cgroup.procs", F_OK, 0) < 0 && (errno == ENOENT || errno == ENODEV);
}
