#include "profile/labels.h"

#include "base/text.h"
#include <string.h>

enum {
  CONTAINER_ID_DIGITS = 64
};

// Runtimes name a container's cgroup ID, or RUNTIME-ID with or without ".scope". The monitor that
// CRI-O and Podman run beside a container is not in it.
static void take_container_id(char *name, struct cgroup_labels *labels) {
  if (text_ends_with(name, ".scope"))
    name[strlen(name) - strlen(".scope")] = 0;
  size_t length = strlen(name);
  if (length < CONTAINER_ID_DIGITS || strstr(name, "conmon"))
    return;
  const char *id = name + length - CONTAINER_ID_DIGITS;
  if (strspn(id, "0123456789abcdef") == CONTAINER_ID_DIGITS && (id == name || strchr("-:", id[-1])))
    TEXT_COPY(labels->container_id, id);
}

// The unit is the first name that is not a slice, as what lies below it is the unit's own. A user's
// service manager is the exception: its units say more than it does.
struct cgroup_labels cgroup_labels(const char *path) {
  struct cgroup_labels labels = {""};
  for (size_t length; *path; path += length + (path[length] != 0)) {
    char name[NAME_MAX + 1];
    length = strcspn(path, "/");
    text_copy(name, MIN(length + 1, sizeof name), path);
    bool is_unit = text_ends_with(name, ".service") || text_ends_with(name, ".scope") ||
                   text_ends_with(name, ".socket") || text_ends_with(name, ".mount");
    if (is_unit && !labels.container_id[0] &&
        (!labels.unit[0] || text_starts_with(labels.unit, "user@")))
      TEXT_COPY(labels.unit, name);
    take_container_id(name, &labels);
  }
  return labels;
}
