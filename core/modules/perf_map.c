// The module of a process's JIT code, whose names are in /tmp/perf-PID.map.
#include "modules/internal.h"

#include <fcntl.h>
#include <stdio.h>

static void perf_map_inspected(struct helper_call *call, int result, struct helper_data *answer) {
  struct module *module = CONTAINER_OF(call, struct module, call);
  const struct inspection *found = (const void *)answer->bytes.data;
  if (result == 0) {
    module->inquiry->request.since_unix_ns = found->process_start_unix_ns;
    if (module->folder_fd < 0)
      module->folder_fd = helper_fds_take(&answer->fds, found->has_file);
    if (found->has_file) {
      module_file_close(&module->file);
      module_file_adopt(&module->file, helper_fds_take(&answer->fds, 0), &found->file);
      module->file.is_growing = true;
    } else if (found->file.inode == module->file.identity.inode) {
      module->file.identity = found->file;
    }
  }
  if (module->is_refresh_due) {
    module_refresh_jit(module);
  } else if (module->has_finished) {
    helper_close(&module->folder_fd);
    inquiry_free(module->inquiry);
    module->inquiry = NULL;
  }
}

void module_refresh_jit(struct module *module) {
  struct inquiry *inquiry = module->inquiry;
  if (module->kind != sonde_ModuleKind_MODULE_JIT || !inquiry)
    return;
  // The helper may have looked already.
  module->is_refresh_due = helper_call_is_pending(&module->call);
  if (module->is_refresh_due)
    return;
  inquiry->request.known = module->file.identity;
  struct helper_request request = {
      inspect_perf_map, &inquiry->request, inquiry->size,
      helper_key(HELPER_KEY_VIEW, fs_view_pid(&inquiry->request.view))};
  int folder_fd = module->folder_fd < 0 ? -1 : fcntl(module->folder_fd, F_DUPFD_CLOEXEC, 0);
  if (folder_fd >= 0)
    helper_fds_add(&request.fds, folder_fd);
  if (folder_fd >= 0 || module->folder_fd < 0)
    helper_call_start(&module->call, &request, perf_map_inspected);
}

bool module_is_refreshing(const struct module *module) {
  return module->kind == sonde_ModuleKind_MODULE_JIT && helper_call_is_pending(&module->call);
}

void module_finish_jit(struct module *module) {
  if (!module)
    return;
  module->has_finished = true;
  if (module->references > 1)
    module_refresh_jit(module);
}

struct module *module_for_jit(const struct fs_view *view, uint32_t pid) {
  uint64_t own_pid = pid, uid = geteuid();
  proc_status_number(pid, "NStgid", true, &own_pid);
  for (size_t i = 0; i < ARRAY_SIZE(view->ids); i++)
    if (proc_status_number(view->ids[i], "Uid", true, &uid) == 0)
      break;
  char path[48];
  snprintf(path, sizeof path, "/tmp/perf-%u.map", (unsigned)own_pid);
  struct module *module = module_new(sonde_ModuleKind_MODULE_JIT, path);
  if (!module || !(module->inquiry = inquiry_new(view, &(struct proc_mapping){.path = path}))) {
    module_unref(module);
    return NULL;
  }
  module->inquiry->request.owner_uid = (uint32_t)uid;
  module->inquiry->request.since_unix_ns = module->created_unix_ns;
  module->is_prepared = true;
  module_refresh_jit(module);
  return module;
}
