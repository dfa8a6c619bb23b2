#include "symbols/debuginfod.h"
#include "base/log.h"
#include <dlfcn.h>

// The library is loaded on first use, because linking it would make every run start libcurl.
// One client lasts for the life of the process, so that it keeps its connections.
typedef void *begin_function(void);
typedef int find_function(void *client, const char *build_id, int zero_for_hex, char **path);

static struct {
  bool is_tried;
  void *client;
  find_function *find[2];
} library;

static void load_library(void) {
  library.is_tried = true;
  void *handle = dlopen("libdebuginfod.so.1", RTLD_NOW);
  if (!handle) {
    log_info("DEBUGINFOD_URLS is ignored, as libdebuginfod is not installed: %s", dlerror());
    return;
  }
  begin_function *begin = (begin_function *)dlsym(handle, "debuginfod_begin");
  library.find[DEBUGINFOD_DEBUG_FILE] = (find_function *)dlsym(handle, "debuginfod_find_debuginfo");
  library.find[DEBUGINFOD_EXECUTABLE] =
      (find_function *)dlsym(handle, "debuginfod_find_executable");
  if (begin && library.find[DEBUGINFOD_DEBUG_FILE] && library.find[DEBUGINFOD_EXECUTABLE])
    library.client = begin();
}

struct file_bytes *debuginfod_fetch(enum debuginfod_kind kind, const char *build_id) {
  const char *urls = getenv("DEBUGINFOD_URLS");
  if (!urls || !urls[0] || !build_id[0])
    return NULL;
  if (!library.is_tried)
    load_library();
  AUTO_FREE char *path = NULL;
  AUTO_CLOSE int fd = library.client ? library.find[kind](library.client, build_id, 0, &path) : -1;
  return fd >= 0 ? file_bytes_from_path(path) : NULL;
}
