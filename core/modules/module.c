#include "modules/internal.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/table.h"
#include "base/text.h"
#include <errno.h>

enum {
  MOST_LOST_CALLS = 3 // to helpers that died
};

static struct table by_mapping, by_file;
static uint32_t count, last_id;
static uint64_t overwritable_ns;

uint32_t module_count(void) {
  return count;
}

static uint64_t inode_key(uint64_t device, uint64_t inode) {
  return hash_u64(device) ^ inode;
}

void module_index_by_mapping(struct module *module) {
  table_put(&by_mapping, inode_key(module->mapped_device, module->mapped_inode), module);
}

void module_index_by_file(struct module *module) {
  table_put(&by_file, inode_key(module->file.identity.device, module->file.identity.inode), module);
}

static void index_remove(struct table *index, uint64_t key, const struct module *module) {
  if (table_get(index, key) == module)
    table_remove(index, key);
  if (!index->count)
    table_free(index);
}

void module_unindex(const struct module *module) {
  const struct file_identity *file = &module->file.identity;
  index_remove(&by_mapping, inode_key(module->mapped_device, module->mapped_inode), module);
  index_remove(&by_file, inode_key(file->device, file->inode), module);
}

struct module *module_find_by_mapping(const struct proc_mapping *mapping) {
  struct module *module = table_get(&by_mapping, inode_key(mapping->device, mapping->inode));
  return module && module->mapped_device == mapping->device &&
                 module->mapped_inode == mapping->inode
             ? module
             : NULL;
}

struct module *module_find_by_file(const struct file_identity *identity) {
  return table_get(&by_file, inode_key(identity->device, identity->inode));
}

struct inquiry *inquiry_new(const struct fs_view *view, const struct proc_mapping *mapping) {
  _Static_assert(offsetof(struct inquiry, path) ==
                     offsetof(struct inquiry, request) + sizeof(struct inspect_request),
                 "the path must follow the request");
  size_t path_size = strlen(mapping->path) + 1;
  struct inquiry *inquiry = calloc(1, sizeof *inquiry + path_size);
  if (!inquiry)
    return NULL;
  inquiry->pin_fd = -1;
  inquiry->size = sizeof inquiry->request + path_size;
  inquiry->request.view = *view;
  inquiry->request.mapping = *mapping;
  inquiry->request.mapping.path = memcpy(inquiry->path, mapping->path, path_size);
  return inquiry;
}

void inquiry_free(struct inquiry *inquiry) {
  if (!inquiry)
    return;
  helper_close(&inquiry->pin_fd);
  module_unref(inquiry->known);
  free(inquiry);
}

bool module_should_ask_again(struct module *module, int result) {
  return result == -ETIMEDOUT || result == -ENOBUFS ||
         (result == -EPIPE && ++module->lost_calls < MOST_LOST_CALLS);
}

struct module *module_new(sonde_ModuleKind kind, const char *path) {
  size_t path_size = strlen(path) + 1;
  struct module *module = count < LIMIT_MODULES ? malloc(sizeof *module + path_size) : NULL;
  if (!module)
    return NULL;
  last_id = last_id == UINT32_MAX ? 1 : last_id + 1;
  *module = (struct module){.id = last_id,
                            .references = 1,
                            .kind = kind,
                            .file.fd = -1,
                            .debug_file.fd = -1,
                            .created_unix_ns = clock_read_ns(CLOCK_REALTIME),
                            .folder_fd = -1};
  memcpy(module->path, path, path_size);
  count++;
  if (module_may_be_overwritten(module))
    overwritable_ns = clock_now_ns();
  return module;
}

struct module *module_ref(struct module *module) {
  if (module)
    module->references++;
  return module;
}

void module_unref(struct module *module) {
  if (!module || --module->references)
    return;
  helper_call_cancel(&module->call);
  module_unindex(module);
  count -= !module->same;
  inquiry_free(module->inquiry);
  module_unref(module->same);
  module_unref(module->stand_in);
  for (struct module *member; (member = module->members); module_unref(member))
    module->members = member->next_member;
  unwind_table_free(module->table);
  if (strcmp(module->path, "[vdso]") == 0) // a few pages of the agent's own
    fd_close(&module->file.fd);
  module_file_close(&module->file);
  module_file_close(&module->debug_file);
  helper_close(&module->folder_fd);
  interner_free(&module->functions);
  free(module);
}

void module_forward(struct module *module, struct module *same) {
  module_unindex(module);
  module->same = module_ref(same);
  count--;
}

void module_set_missing(struct module *module, int error) {
  module->kind = sonde_ModuleKind_MODULE_MISSING;
  module->problem = error == -ESTALE      ? "it was rewritten after it was mapped"
                    : error == -ENOENT    ? "it is deleted or out of the agent's reach"
                    : error == -ETIMEDOUT ? "its file system or its process did not answer"
                    : error == -ENOEXEC   ? "it is not an ELF file"
                    : error == -ENOTSUP   ? "it is not 64-bit little-endian code"
                    : error == -EBADMSG || error == -ENODATA ? "it is malformed or cut short"
                                                             : strerrordesc_np(-error);
}

struct module *module_stand_in(struct module *module) {
  if (!module->stand_in &&
      (module->stand_in = module_new(sonde_ModuleKind_MODULE_MISSING, module->path))) {
    module_set_missing(module->stand_in, -ETIMEDOUT);
    module->stand_in->is_prepared = true;
  }
  return module->stand_in;
}

struct module *module_for_kernel(void) {
  return module_new(sonde_ModuleKind_MODULE_KERNEL, "[kernel]");
}

struct module *module_for_runtime(const char *language) {
  return module_new(sonde_ModuleKind_MODULE_RUNTIME, language);
}

// `description` may be NULL.
static void file_adopt_described(struct module_file *file, int fd,
                                 const sonde_Module *description) {
  struct file_identity identity;
  identity_read_cached(fd, &identity);
  // Only a library inside an archive is smaller than its file.
  if (description && description->modified_ns == identity.modified_ns &&
      description->size < identity.size) {
    identity.base = identity.size - description->size;
    identity.size = description->size;
  }
  module_file_adopt(file, fd, &identity);
  if (description && identity.links)
    module_file_learn_digest(file);
}

struct module *module_for_names(const sonde_Module *description, int fd, int debug_fd) {
  struct module *module = module_new(description->kind, description->path);
  if (!module) {
    helper_close(&fd);
    helper_close(&debug_fd);
    return NULL;
  }
  module->is_prepared = module->has_finished = true;
  module->build_id_size = MIN(description->build_id.size, sizeof module->build_id);
  memcpy(module->build_id, description->build_id.bytes, module->build_id_size);
  bool is_file = module->kind == sonde_ModuleKind_MODULE_FILE;
  if (fd >= 0)
    file_adopt_described(&module->file, fd, is_file ? description : NULL);
  module->file.is_growing = module->kind == sonde_ModuleKind_MODULE_JIT;
  if (debug_fd >= 0)
    file_adopt_described(&module->debug_file, debug_fd, NULL);
  return module;
}

// A package manager replaces a file by renaming, which leaves the one that is held as it was.
bool module_may_be_overwritten(const struct module *module) {
  static const char *const systems[] = {"/usr/", "/lib/",  "/lib64/",
                                        "/bin/", "/sbin/", "/nix/store/"};
  if (module->kind != sonde_ModuleKind_MODULE_FILE)
    return false;
  for (size_t i = 0; i < ARRAY_SIZE(systems); i++)
    if (text_starts_with(module->path, systems[i]))
      return text_starts_with(module->path, "/usr/local/");
  return module->path[0] == '/';
}

uint64_t module_latest_overwritable_ns(void) {
  return overwritable_ns;
}

bool module_is_gone(const struct module *module) {
  if (module->kind == sonde_ModuleKind_MODULE_JIT)
    return module->has_finished && !helper_call_is_pending(&module->call);
  struct file_identity now;
  return module->path[0] == '/' && (identity_read_cached(module->file.fd, &now) < 0 || !now.links);
}

void module_rest(struct module *module) {
  if (module->references > 1 || !module->table)
    return;
  unwind_table_free(module->table);
  module->table = NULL;
}

void module_describe(const struct module *module, sonde_Module *description) {
  const struct file_identity *file =
      module->problem ? &(struct file_identity){0} : &module->file.identity;
  *description = (sonde_Module){.id = module->id,
                                .kind = module->kind,
                                .size = file->size,
                                .debug_size = module->debug_file.identity.size,
                                .device = module->file.is_local ? file->device : 0,
                                .inode = file->inode,
                                .modified_ns = file->modified_ns};
  TEXT_COPY(description->path, module->path);
  text_make_printable(description->path);
  TEXT_COPY(description->boot_id, boot_id());
  TEXT_COPY(description->problem, module->problem ? module->problem : "");
  description->build_id.size =
      (pb_size_t)MIN(module->build_id_size, sizeof description->build_id.bytes);
  memcpy(description->build_id.bytes, module->build_id, description->build_id.size);
}

struct module_file *module_served_file(struct module *module, bool debug_file) {
  struct module_file *file = debug_file ? &module->debug_file : &module->file;
  return file->fd < 0 || module->problem ? NULL : file;
}
