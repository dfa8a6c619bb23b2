// Cgroups: which one a process is in, and the folder of one that is given by path or by unit.
#pragma once

#include "base/error.h"

// A path as in /proc/PID/cgroup, shared between processes. NULL is the root, or unknown.
struct cgroup_name;

// Replaces `*name` with the process's, unless the process is gone.
void cgroup_name_read(uint32_t pid, struct cgroup_name **name);
struct cgroup_name *cgroup_name_ref(struct cgroup_name *name);
void cgroup_name_unref(struct cgroup_name *name);
// "" for NULL.
const char *cgroup_name_text(const struct cgroup_name *name);
// Picks the path from the text of /proc/PID/cgroup, in place.
const char *cgroup_path_parse(char *text);

// Each returns a descriptor or a negative errno. `path` is a folder, or lies below the mount.
int cgroup_open(const char *path, struct error *error);
int cgroup_open_unit(const char *unit, struct error *error);
bool cgroup_is_removed(int fd);
