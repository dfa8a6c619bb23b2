#include "cli/sibling.h"

#include "base/text.h"
#include <limits.h>
#include <string.h>

void sibling_exec(const char *name, char *const *arguments) {
  char path[PATH_MAX + NAME_MAX + 1] = "";
  char *slash = readlink("/proc/self/exe", path, PATH_MAX) > 0 ? strrchr(path, '/') : NULL;
  if (slash)
    text_copy(slash + 1, NAME_MAX + 1, name);
  execvp(slash && access(path, X_OK) == 0 ? path : name, arguments);
}
