// Finding programs: those of this installation, which lie next to the running one, and others.
#pragma once

#include "base/error.h"
#include <limits.h>

// Leaves in `path` where `name` belongs, and checks that it can be run from there. A stranger's
// file is refused, as the running program may lie in a folder such as /tmp.
int sibling_find(const char *name, char path[static PATH_MAX], struct error *error);

// The same, for execvp: returns `path`, or else `name`, to be looked for in PATH.
const char *sibling_or_name(const char *name, char path[static PATH_MAX]);

// Looks in PATH.
bool program_find(const char *name, char path[static PATH_MAX]);
bool program_is_installed(const char *name);
