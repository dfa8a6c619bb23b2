#include "base/sibling.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

int sibling_find(const char *name, char path[static PATH_MAX], struct error *error) {
  static const char self[] = "/proc/self/exe";
  memset(path, 0, PATH_MAX);
  char *slash = readlink(self, path, PATH_MAX - 1) > 0 ? strrchr(path, '/') : NULL;
  if (!slash || strlen(name) >= (size_t)(path + PATH_MAX - (slash + 1)))
    return ERROR(error, -ENOENT, "cannot find %s, as %s does not say where this program is", name,
                 self);
  memcpy(slash + 1, name, strlen(name) + 1);
  struct stat sibling, ours;
  if (fstatat(AT_FDCWD, path, &sibling, AT_SYMLINK_NOFOLLOW) < 0 || access(path, X_OK) < 0)
    return ERROR(error, -errno, "cannot run %s: %m", path);
  if (sibling.st_uid != 0 && sibling.st_uid != geteuid() &&
      (stat(self, &ours) < 0 || sibling.st_uid != ours.st_uid))
    return ERROR(error, -EPERM, "will not run %s, which user %u owns", path, sibling.st_uid);
  return 0;
}

const char *sibling_or_name(const char *name, char path[static PATH_MAX]) {
  struct error ignored;
  return sibling_find(name, path, &ignored) == 0 ? path : name;
}

bool program_find(const char *name, char path[static PATH_MAX]) {
  for (const char *at = getenv("PATH") ?: "/bin:/usr/bin"; *at; at += strspn(at, ":")) {
    int length = (int)strcspn(at, ":");
    struct stat status;
    if (length && snprintf(path, PATH_MAX, "%.*s/%s", length, at, name) < PATH_MAX &&
        access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
      return true;
    at += length;
  }
  return false;
}

bool program_is_installed(const char *name) {
  char path[PATH_MAX];
  return program_find(name, path);
}
