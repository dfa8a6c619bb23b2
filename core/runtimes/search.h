// Looks for a runtime among the files that a process has mapped. The searches may block.
#pragma once

#include "modules/locate.h"
#include "runtimes/runtime.h"

// Whether a file is worth searching, by its path: it is a program, or named like a runtime's
// library.
bool runtime_may_be_in(const char *path);

// Each returns 0, with the kind RUNTIME_NONE if there is none, or why it could not tell. A runtime
// that has started is attached to as well.
int runtime_search_mapping(const struct fs_view *view, const struct proc_mapping *mapping,
                           struct runtime_build *build);
int runtime_search_process(const struct fs_view *view, struct runtime_build *build);
