// Files from the servers in DEBUGINFOD_URLS, through libdebuginfod and its cache.
#pragma once

#include "symbols/file_bytes.h"

enum debuginfod_kind {
  DEBUGINFOD_DEBUG_FILE,
  DEBUGINFOD_EXECUTABLE,
};

// NULL if no server is configured, the library is missing, or no server has the file.
struct file_bytes *debuginfod_fetch(enum debuginfod_kind kind, const char *build_id);
