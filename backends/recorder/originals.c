#include "backends/recorder/originals.h"

#include "backends/recorder/symbol_snapshot.h"
#include "base/file.h"
#include "modules/inspect.h"
#include <fcntl.h>
#include <sys/mman.h>

enum {
  COPY_DEADLINE_MS = 5000
};

struct copy_request {
  struct original_copy copy;
  struct file_identity identity;
};

// If the file is still at its path and unchanged, or a perf map only longer. A device's number can
// change with a reboot.
static int original_open(const sonde_Module *description, struct file_identity *identity) {
  AUTO_CLOSE int root_fd = locate_root(&(struct fs_view){0});
  AUTO_CLOSE int fd =
      description->path[0] == '/' ? locate_file(root_fd, description->path, false) : -1;
  if (fd < 0 || identity_read(fd, identity) < 0 || identity->inode != description->inode)
    return -ESTALE;
  bool is_the_same = description->kind == sonde_ModuleKind_MODULE_JIT
                         ? identity->size >= description->size
                         : identity->size == description->size &&
                               identity->modified_ns == description->modified_ns;
  return is_the_same ? fd_take(&fd) : -ESTALE;
}

static int blocks_copy(struct symbol_snapshot_plan *plan, struct buffer *out, int out_fd) {
  int result;
  while ((result = symbol_snapshot_next(plan, out)) > 0) {
    if (out_fd < 0)
      continue;
    if ((result = file_write_all(out_fd, out->data, out->size)) < 0)
      break;
    buffer_clear(out);
  }
  return result;
}

static int copy_serve(struct helper_data *request, struct helper_data *answer) {
  struct copy_request *asked = (void *)request->bytes.data;
  const struct original_copy *copy = &asked->copy;
  AUTO_CLOSE int fd = request->fds.count ? locate_reopen(request->fds.all[0])
                                         : original_open(&copy->description, &asked->identity);
  if (fd < 0)
    return fd;
  struct part_source part = part_source_make(fd, asked->identity.base);
  CLEANUP(symbol_snapshot_plan_free) struct symbol_snapshot_plan plan = {0};
  int result = symbol_snapshot_plan(&plan, &part.source, &copy->description, copy->is_debug_file,
                                    copy->offset);
  if (result < 0 || copy->offset + plan.bytes > copy->most_bytes)
    return result < 0 ? result : -EFBIG;
  AUTO_CLOSE int out_fd = copy->is_wanted_as_file ? memfd_create("snapshot", MFD_CLOEXEC) : -1;
  if (copy->is_wanted_as_file && out_fd < 0)
    return -errno;
  result = blocks_copy(&plan, &answer->bytes, out_fd);
  if (copy->description.kind == sonde_ModuleKind_MODULE_FILE &&
      identity_verify(fd, &asked->identity) == -ESTALE)
    result = -ESTALE;
  return result < 0 || out_fd < 0 ? result : helper_fds_add(&answer->fds, fd_take(&out_fd));
}

// One at a time for each file system, and apart from the reads that samples wait for.
static struct helper_request request_about(uint64_t device, helper_procedure *procedure) {
  return (struct helper_request){procedure, .key = helper_key(HELPER_KEY_DEVICE, device)};
}

int original_copy_start(struct helper_call *call, const struct original_copy *copy,
                        const struct module_file *file, helper_handler *handler) {
  struct copy_request asked = {*copy, file ? file->identity : (struct file_identity){0}};
  struct helper_request request =
      request_about(file ? file->identity.device : copy->description.device, copy_serve);
  request.data = &asked;
  request.size = sizeof asked;
  request.deadline_ms = COPY_DEADLINE_MS;
  return file ? module_file_call(file, call, &request, handler)
              : helper_call_start(call, &request, handler);
}

static int answer_add(struct helper_data *answer, int fd, int flag) {
  int held = fd < 0 ? fd : locate_for_loop(fd);
  return held >= 0 && helper_fds_add(&answer->fds, held) == 0 ? flag : 0;
}

static int find_serve(struct helper_data *request, struct helper_data *answer) {
  const sonde_Module *description = (const void *)request->bytes.data;
  struct file_identity identity = {0};
  AUTO_CLOSE int fd = original_open(description, &identity);
  AUTO_CLOSE int snapshot_fd = helper_fds_take(&request->fds, 0);
  AUTO_CLOSE int debug_fd =
      inspect_open_debug_file(&(struct fs_view){0}, description->path, fd >= 0 ? fd : snapshot_fd,
                              fd >= 0 ? &identity : &(struct file_identity){0});
  int found = answer_add(answer, fd, ORIGINAL_FILE);
  return found | answer_add(answer, debug_fd, ORIGINAL_DEBUG_FILE);
}

int original_find_start(struct helper_call *call, const sonde_Module *description, int snapshot_fd,
                        helper_handler *handler) {
  struct helper_request request = request_about(description->device, find_serve);
  request.data = description;
  request.size = sizeof *description;
  int copy = snapshot_fd < 0 ? -1 : fcntl(snapshot_fd, F_DUPFD_CLOEXEC, 0);
  if (copy >= 0)
    helper_fds_add(&request.fds, copy);
  return helper_call_start(call, &request, handler);
}
