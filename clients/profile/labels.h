// What a cgroup's path says about the processes in it.
#pragma once

#include <limits.h>

// Each is "" if there is none.
struct cgroup_labels {
  char container_id[65];
  char unit[NAME_MAX + 1];
};

struct cgroup_labels cgroup_labels(const char *path);
