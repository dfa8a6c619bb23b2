#include "modules/module.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/table.h"
#include "base/text.h"
#include "modules/rescue.h"
#include <elf.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

static struct table by_inode;
static uint32_t count, last_id;

uint32_t module_count(void) {
  return count;
}

static uint64_t inode_key(uint64_t device, uint64_t inode) {
  return hash_u64(device) ^ inode;
}

static struct module *module_new(sonde_ModuleKind kind, const char *path) {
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
                            .folder_fd = -1};
  memcpy(module->path, path, path_size);
  count++;
  return module;
}

static void file_adopt(struct module_file *file, int fd) {
  struct stat status = {0};
  fstat(fd, &status);
  *file = (struct module_file){fd, (uint64_t)status.st_size, status.st_dev, status.st_ino,
                               timespec_ns(status.st_mtim)};
}

static bool file_is_unchanged(const struct module_file *file) {
  struct stat status;
  return fstat(file->fd, &status) == 0 && (uint64_t)status.st_size == file->size &&
         timespec_ns(status.st_mtim) == file->modified_ns;
}

static void file_close(struct module_file *file) {
  elf_file_free(file->elf);
  fd_close(&file->fd);
  *file = (struct module_file){.fd = -1};
}

struct module *module_ref(struct module *module) {
  if (module)
    module->references++;
  return module;
}

static void module_uncache(const struct module *module) {
  uint64_t key = inode_key(module->mapped_device, module->mapped_inode);
  if (table_get(&by_inode, key) == module)
    table_remove(&by_inode, key);
  if (!by_inode.count)
    table_free(&by_inode);
}

void module_unref(struct module *module) {
  if (!module || --module->references)
    return;
  module_uncache(module);
  unwind_table_free(module->table);
  file_close(&module->file);
  file_close(&module->debug_file);
  fd_close(&module->folder_fd);
  interner_free(&module->functions);
  free(module);
  count--;
}

static void module_set_missing(struct module *module, int error) {
  file_close(&module->file);
  module->kind = sonde_ModuleKind_MODULE_MISSING;
  module->problem = error == -ESTALE    ? "it was rewritten after it was mapped"
                    : error == -ENOENT  ? "it is deleted or out of the agent's reach"
                    : error == -ENOEXEC ? "it is not an ELF file"
                    : error == -ENOTSUP ? "it is not 64-bit little-endian code"
                    : error == -EBADMSG || error == -ENODATA ? "it is malformed or cut short"
                                                             : strerrordesc_np(-error);
}

static struct module *module_open(const struct viewpoint *viewpoint,
                                  const struct proc_mapping *mapping) {
  uint64_t key = inode_key(mapping->device, mapping->inode);
  struct module *known = table_get(&by_inode, key);
  if (known && (known->mapped_device != mapping->device || known->mapped_inode != mapping->inode))
    known = NULL;
  // While a file is held its inode cannot go to another, but it can be rewritten in place.
  if (known && known->file.fd >= 0 && file_is_unchanged(&known->file))
    return module_ref(known);

  int fd =
      strcmp(mapping->path, "[vdso]") == 0 ? locate_vdso() : locate_mapped_file(viewpoint, mapping);
  if (fd < 0 && known && known->problem && known->mapped_generation == mapping->generation &&
      text_starts_with(mapping->path, known->path))
    return module_ref(known);

  char path[PATH_MAX];
  TEXT_COPY(path, mapping->path);
  if (text_ends_with(path, " (deleted)"))
    path[strlen(path) - strlen(" (deleted)")] = 0;
  struct module *module = module_new(sonde_ModuleKind_MODULE_FILE, path);
  if (!module) {
    fd_close(&fd);
    return NULL;
  }
  module->mapped_device = mapping->device;
  module->mapped_inode = mapping->inode;
  module->mapped_generation = mapping->generation;
  if (fd >= 0)
    file_adopt(&module->file, fd);
  else
    module_set_missing(module, fd);
  // Failing to cache it only costs another open.
  table_put(&by_inode, key, module);
  return module;
}

// A memfd has none, and is filled by its owner as it pleases.
static bool file_has_name(const struct module_file *file) {
  struct stat status;
  return fstat(file->fd, &status) == 0 && status.st_nlink;
}

static bool was_rewritten_since(const struct module_file *file, uint64_t time_ns) {
  uint64_t now_unix_ns = clock_read_ns(CLOCK_REALTIME);
  char magic[SELFMAG];
  return time_ns && file->modified_ns > now_unix_ns - (clock_now_ns() - time_ns) &&
         file->modified_ns <= now_unix_ns && file_has_name(file) &&
         (file_read_at(file->fd, magic, sizeof magic, 0) < 0 ||
          memcmp(magic, ELFMAG, SELFMAG) == 0);
}

struct module *module_for_mapping(const struct viewpoint *viewpoint,
                                  const struct proc_mapping *mapping) {
  struct module *module = module_open(viewpoint, mapping);
  if (!module || !was_rewritten_since(&module->file, mapping->time_ns))
    return module;
  struct module *missing = module_new(sonde_ModuleKind_MODULE_MISSING, module->path);
  module_unref(module);
  if (missing) {
    module_set_missing(missing, -ESTALE);
    missing->is_prepared = true;
  }
  return missing;
}

struct module *module_for_kernel(void) {
  return module_new(sonde_ModuleKind_MODULE_KERNEL, "[kernel]");
}

struct module *module_for_runtime(const char *language) {
  return module_new(sonde_ModuleKind_MODULE_RUNTIME, language);
}

// Anyone can write in /tmp, and an earlier process with the same pid may have left a map there.
void module_refresh_jit(struct module *module) {
  AUTO_CLOSE int fd = module->folder_fd < 0
                          ? -1
                          : locate_file(module->folder_fd, strrchr(module->path, '/'), false);
  struct stat status;
  if (fd >= 0 && fstat(fd, &status) == 0 &&
      (status.st_uid == module->owner_uid || status.st_uid == 0) && status.st_nlink == 1 &&
      timespec_ns(status.st_mtim) + 2 * NS_PER_S >= module->process_start_unix_ns) {
    file_close(&module->file);
    file_adopt(&module->file, fd_take(&fd));
  }
}

void module_finish_jit(struct module *module) {
  if (!module)
    return;
  module_refresh_jit(module);
  fd_close(&module->folder_fd);
}

struct module *module_for_jit(const struct viewpoint *viewpoint, uint32_t pid) {
  uint64_t own_pid = pid, uid = geteuid();
  proc_status_number(pid, "NStgid", true, &own_pid);
  for (size_t i = 0; i < ARRAY_SIZE(viewpoint->ids); i++)
    if (proc_status_number(viewpoint->ids[i], "Uid", true, &uid) == 0)
      break;
  char path[48];
  snprintf(path, sizeof path, "/tmp/perf-%u.map", (unsigned)own_pid);
  struct module *module = module_new(sonde_ModuleKind_MODULE_JIT, path);
  if (!module)
    return NULL;

  struct proc_stat stat;
  uint64_t age_ns =
      proc_stat_read(pid, &stat) == 0 ? clock_read_ns(CLOCK_BOOTTIME) - stat.start_boot_ns : 0;
  module->process_start_unix_ns = clock_read_ns(CLOCK_REALTIME) - age_ns;
  module->owner_uid = (uint32_t)uid;
  module->is_prepared = true;
  AUTO_CLOSE int root_fd = locate_root(viewpoint);
  module->folder_fd = locate_folder(root_fd, "/tmp");
  module_refresh_jit(module);
  return module;
}

// With no build id to compare, the client checks the debug link's checksum.
static bool debug_file_try(struct module *module, int root_fd, const char *path) {
  int fd = locate_file(root_fd, path, true);
  if (fd < 0)
    return false;
  struct module_file *debug = &module->debug_file;
  file_adopt(debug, fd);
  bool is_itself = debug->device == module->file.device && debug->inode == module->file.inode;
  if (!is_itself && elf_file_open(fd, &debug->elf) == 0) {
    const uint8_t *wanted, *found;
    size_t size = elf_file_build_id(module->file.elf, &wanted);
    if (elf_file_build_id(debug->elf, &found) == size &&
        (!size || memcmp(wanted, found, size) == 0))
      return true;
  }
  file_close(debug);
  return false;
}

// The same places as gdb.
static void debug_file_find(struct module *module, const struct viewpoint *viewpoint) {
  AUTO_CLOSE int root_fd = locate_root(viewpoint);
  char path[PATH_MAX + NAME_MAX + 32], name[NAME_MAX + 1];
  const uint8_t *build_id;
  size_t size = elf_file_build_id(module->file.elf, &build_id);
  if (size >= 2) {
    text_from_bytes_hex(name, build_id, size);
    snprintf(path, sizeof path, "/usr/lib/debug/.build-id/%.2s/%s.debug", name, name + 2);
    if (debug_file_try(module, root_fd, path))
      return;
  }
  const char *slash = strrchr(module->path, '/');
  if (!slash || !elf_file_debug_link(module->file.elf, name, sizeof name))
    return;
  static const char *const places[][2] = {{"", ""}, {"", "/.debug"}, {"/usr/lib/debug", ""}};
  for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
    snprintf(path, sizeof path, "%s%.*s%s/%s", places[i][0], (int)(slash - module->path),
             module->path, places[i][1], name);
    if (debug_file_try(module, root_fd, path))
      return;
  }
}

// By now the loader has mapped all of the file, which it may not have at the first record.
static bool module_rescue(struct module *module, const struct viewpoint *viewpoint) {
  bool is_copy = false;
  int fd = rescue_file(viewpoint, module->mapped_device, module->mapped_inode, &is_copy);
  if (fd < 0)
    return false;
  // A copy does not keep the inode from going to another file.
  if (is_copy)
    module_uncache(module);
  file_adopt(&module->file, fd);
  module->kind = sonde_ModuleKind_MODULE_FILE;
  module->problem = NULL;
  return true;
}

void module_prepare(struct module *module, const struct viewpoint *viewpoint) {
  if (module->is_prepared && module->file.elf && !module->table)
    module->table = unwind_table_new(module->file.elf, module->debug_file.elf);
  if (module->is_prepared)
    return;
  module->is_prepared = true;
  if (module->file.fd < 0 && !module_rescue(module, viewpoint))
    return;
  int result = elf_file_open(module->file.fd, &module->file.elf);
  // A JIT compiler keeps writing to its cache, but one who copies over a library first empties it.
  module->is_data = result == -ENOEXEC && module->file.size &&
                    file_read_at(module->file.fd, &(char){0}, 1, 0) == 0;
  if (!module->is_data && !file_is_unchanged(&module->file) && file_has_name(&module->file))
    result = -ESTALE;
  if (result < 0) {
    module_set_missing(module, result);
    return;
  }
  debug_file_find(module, viewpoint);
  module->table = unwind_table_new(module->file.elf, module->debug_file.elf);
}

bool module_is_gone(const struct module *module) {
  if (module->kind == sonde_ModuleKind_MODULE_JIT)
    return module->folder_fd < 0;
  return module->path[0] == '/' && !file_has_name(&module->file);
}

void module_rest(struct module *module) {
  if (module->references > 1 || !module->table)
    return;
  unwind_table_free(module->table);
  module->table = NULL;
}

struct module *module_for_names(const sonde_Module *description, int fd, int debug_fd) {
  struct module *module = module_new(description->kind, description->path);
  if (!module) {
    fd_close(&fd);
    fd_close(&debug_fd);
    return NULL;
  }
  module->is_prepared = true;
  file_adopt(&module->file, fd);
  if (module->kind == sonde_ModuleKind_MODULE_FILE && elf_file_open(fd, &module->file.elf) == 0)
    debug_file_find(module, &(struct viewpoint){0});
  if (module->debug_file.fd < 0 && debug_fd >= 0)
    file_adopt(&module->debug_file, fd_take(&debug_fd));
  fd_close(&debug_fd);
  return module;
}

void module_describe(const struct module *module, sonde_Module *description) {
  *description = (sonde_Module){.id = module->id,
                                .kind = module->kind,
                                .size = module->file.size,
                                .debug_size = module->debug_file.size,
                                .device = module->file.device,
                                .inode = module->file.inode,
                                .modified_ns = module->file.modified_ns};
  TEXT_COPY(description->path, module->path);
  text_make_printable(description->path);
  TEXT_COPY(description->boot_id, boot_id());
  TEXT_COPY(description->problem, module->problem ? module->problem : "");
  const uint8_t *build_id;
  size_t size = module->file.elf ? elf_file_build_id(module->file.elf, &build_id) : 0;
  description->build_id.size = (pb_size_t)MIN(size, sizeof description->build_id.bytes);
  if (size)
    memcpy(description->build_id.bytes, build_id, description->build_id.size);
}

int module_readable_fd(struct module *module, bool debug_file) {
  const struct module_file *file = debug_file ? &module->debug_file : &module->file;
  if (file->fd < 0)
    return -ENOENT;
  return module->kind == sonde_ModuleKind_MODULE_JIT || file_is_unchanged(file) ? file->fd
                                                                                : -ESTALE;
}
