// From a mapping to the module of its file.
#include "modules/internal.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"
#include <fcntl.h>
#include <limits.h>
#include <sys/sysmacros.h>

// Limit: mappings of one archive that are searched for a library. Past it: they are taken for the
// output of a JIT compiler.
#define LIMIT_ARCHIVE_MEMBERS 256U

enum {
  // With an inspection through one process, before another that needs it asks for itself.
  FIRST_PATIENCE_MS = 100
};

static uint64_t since_unix_ns(const struct proc_mapping *mapping) {
  if (!mapping->time_ns)
    return mapping->process_start_unix_ns;
  uint64_t now_ns = clock_now_ns();
  return clock_read_ns(CLOCK_REALTIME) - (now_ns - MIN(now_ns, mapping->time_ns));
}

static bool is_as_mapped(int fd, const struct file_identity *known,
                         const struct proc_mapping *mapping) {
  struct inspect_request request = {.mapping = *mapping, .since_unix_ns = since_unix_ns(mapping)};
  struct file_identity now;
  return identity_read_cached(fd, &now) == 0 && identity_is_untouched(known, &now) &&
         !inspect_is_in_doubt(&request, &now);
}

// Whether `known`, whose mappings show the same numbers, is surely of the same file and content.
// While a file is held its inode cannot go to another, but it can be rewritten in place.
static bool module_serves(const struct module *known, const struct fs_view *view,
                          const struct proc_mapping *mapping) {
  if (known->mapped_generation && mapping->generation &&
      known->mapped_generation != mapping->generation)
    return false;
  const struct inquiry *inquiry = known->inquiry;
  if (inquiry && inquiry->pin_fd >= 0 && inquiry->pinned.device == mapping->device)
    return !inspect_is_in_doubt(&inquiry->request, &inquiry->pinned) &&
           is_as_mapped(inquiry->pin_fd, &inquiry->pinned, mapping);
  if (inquiry)
    return fs_view_pid(&inquiry->request.view) == fs_view_pid(view) &&
           strcmp(inquiry->path, mapping->path) == 0;
  return known->file.fd >= 0 && known->is_unique &&
         ((known->is_data && !known->file.identity.links) ||
          is_as_mapped(known->file.fd, &known->file.identity, mapping));
}

static void module_set_stale(struct module *module) {
  module_unindex(module);
  module_file_close(&module->file);
  module_set_missing(module, -ESTALE);
  module->is_prepared = true;
}

// A process that maps a file again after it has changed may have unmapped it first. Its memory
// then says nothing about what it had mapped before.
static void module_note_remapping(struct module *known, const struct fs_view *view,
                                  const struct proc_mapping *mapping) {
  struct inquiry *inquiry = known->inquiry;
  if (!inquiry || inquiry->pin_fd < 0 || !inquiry->request.mapping.time_ns ||
      fs_view_pid(&inquiry->request.view) != fs_view_pid(view) ||
      !inspect_is_in_doubt(&inquiry->request, &inquiry->pinned) ||
      !is_as_mapped(inquiry->pin_fd, &inquiry->pinned, mapping))
    return;
  helper_call_cancel(&known->call);
  known->inquiry = NULL;
  inquiry_free(inquiry);
  module_set_stale(known);
}

static void module_not_found(struct module *module, struct module *known, int error) {
  if (known && known->problem && known->file.fd < 0 && !known->same &&
      major(known->mapped_device) && known->mapped_generation == module->mapped_generation &&
      strcmp(known->path, module->path) == 0) {
    module_forward(module, known);
    module_index_by_mapping(known);
  } else {
    module_set_missing(module, error);
  }
}

static void module_found(struct module *module, const struct inspection *found, int *fd) {
  const struct inquiry *inquiry = module->inquiry;
  struct module *same = found->has_file ? module_find_by_file(&found->file) : inquiry->known;
  if (same && (same->file.fd < 0 || !identity_has_same_content(&same->file.identity, &found->file)))
    same = NULL;
  // What it held before the mapping was made, and holds now, is what was mapped.
  if (same && (!found->is_rewritten || same->created_unix_ns < inquiry->request.since_unix_ns)) {
    same->file.identity = found->file;
    module_forward(module, same);
    module_index_by_mapping(same);
  } else if (found->is_rewritten || *fd < 0) {
    module_set_stale(module);
  } else {
    module_file_adopt(&module->file, fd_take(fd), &found->file);
    module->is_unique = found->is_unique;
    module_index_by_file(module);
  }
}

static void mapping_inspected(struct helper_call *call, int result, struct helper_data *answer) {
  struct module *module = CONTAINER_OF(call, struct module, call);
  if (module_should_ask_again(module, result))
    return;
  int fd = helper_fds_take(&answer->fds, 0);
  if (result < 0)
    module_not_found(module, module->inquiry->known, result);
  else
    module_found(module, (const void *)answer->bytes.data, &fd);
  helper_close(&fd);
  // The file is held by now, so this close is not its last.
  if (module->file.fd >= 0 || module->same)
    fd_close(&module->inquiry->pin_fd);
  inquiry_free(module->inquiry);
  module->inquiry = NULL;
}

// One process gets one helper for each file system, and one file system only a few.
static int mapping_inspect(struct module *module) {
  struct inquiry *inquiry = module->inquiry;
  uint64_t device = module->mapped_device;
  struct helper_request request = {
      inspect_mapping, &inquiry->request, inquiry->size,
      helper_key(HELPER_KEY_VIEW, hash_u64(device) ^ fs_view_pid(&inquiry->request.view)),
      helper_key(HELPER_KEY_DEVICE, device)};
  int pin_fd = inquiry->pin_fd < 0 ? -1 : fcntl(inquiry->pin_fd, F_DUPFD_CLOEXEC, 0);
  if (pin_fd >= 0)
    helper_fds_add(&request.fds, pin_fd);
  return helper_call_start(&module->call, &request, mapping_inspected);
}

// A program that runs for a millisecond may be deleted before a helper gets to it.
static void inquiry_pin(struct inquiry *inquiry) {
  inquiry->pin_fd = file_open_cached(inquiry->path);
  if (inquiry->pin_fd < 0 || identity_read_cached(inquiry->pin_fd, &inquiry->pinned) < 0 ||
      inquiry->pinned.inode != inquiry->request.mapping.inode)
    fd_close(&inquiry->pin_fd);
}

static void vdso_open(struct module *module) {
  struct file_identity identity;
  int fd = locate_vdso();
  if (fd < 0) {
    module_set_missing(module, fd);
    module->is_prepared = true;
    return;
  }
  identity_read_cached(fd, &identity);
  module_file_adopt(&module->file, fd, &identity);
  module->is_unique = true;
}

struct module *module_for_mapping(const struct fs_view *view, const struct proc_mapping *mapping) {
  struct module *known = module_find_by_mapping(mapping);
  if (known && module_serves(known, view, mapping))
    return module_ref(known);
  if (known)
    module_note_remapping(known, view, mapping);

  char path[PATH_MAX];
  TEXT_COPY(path, mapping->path);
  if (text_ends_with(path, " (deleted)"))
    path[strlen(path) - strlen(" (deleted)")] = 0;
  bool is_vdso = strcmp(path, "[vdso]") == 0;
  struct module *module =
      strlen(mapping->path) < 2 * PATH_MAX ? module_new(sonde_ModuleKind_MODULE_FILE, path) : NULL;
  if (!module || (!is_vdso && !(module->inquiry = inquiry_new(view, mapping)))) {
    module_unref(module);
    return NULL;
  }
  module->mapped_device = mapping->device;
  module->mapped_inode = mapping->inode;
  module->mapped_generation = mapping->generation;
  module_index_by_mapping(module);
  if (is_vdso) {
    vdso_open(module);
    return module;
  }
  struct inquiry *inquiry = module->inquiry;
  inquiry->request.since_unix_ns = since_unix_ns(mapping);
  if (known && !known->inquiry) {
    inquiry->known = module_ref(known);
    inquiry->request.known = known->file.identity;
  }
  inquiry_pin(inquiry);
  mapping_inspect(module); // module_prepare tries again
  return module;
}

// What to return while `module`'s call, whose start gave `result`, has brought no answer.
static int module_wait(struct module *module, int result) {
  helper_call_hurry(&module->call);
  return result == 0 && helper_call_is_pending(&module->call) ? -EINPROGRESS : -ETIMEDOUT;
}

static void module_inspected(struct helper_call *call, int result, struct helper_data *answer) {
  struct module *module = CONTAINER_OF(call, struct module, call);
  if (module_should_ask_again(module, result))
    return;
  module->is_inspected = true;
  if (result == -ESTALE)
    module_set_stale(module);
  if (result < 0)
    return;
  const struct inspection *found = (const void *)answer->bytes.data;
  if (found->has_file) {
    // Other processes find the file for themselves: a copy does not keep its inode from going to
    // another, and it is not known whether its numbers are unique.
    module_unindex(module);
    module_file_adopt(&module->file, helper_fds_take(&answer->fds, 0), &found->file);
    module->kind = sonde_ModuleKind_MODULE_FILE;
    module->problem = NULL;
  } else if (module->file.identity.size == found->file.size) {
    module->file.identity = found->file;
  } else {
    int fd = fd_take(&module->file.fd);
    module_file_close(&module->file);
    module_file_adopt(&module->file, fd, &found->file);
  }
  if (found->has_debug_file)
    module_file_adopt(&module->debug_file, helper_fds_take(&answer->fds, found->has_file),
                      &found->debug_file);
}

// The search goes through the process's folders, any of which may be stuck while the file is not.
// Other processes wait for the answer too, so it must not queue behind the process's other calls.
static int module_inspect(struct module *module, const struct fs_view *view, uint64_t address) {
  struct inquiry *inquiry = inquiry_new(
      view, &(struct proc_mapping){address, .device = module->mapped_device,
                                   .inode = module->mapped_inode, .path = module->path});
  if (!inquiry)
    return -ENOMEM;
  inquiry->request.known = module->file.identity;
  module->asker_pid = fs_view_pid(view);
  module->patience_ns = MAX(2 * module->patience_ns, FIRST_PATIENCE_MS * NS_PER_MS);
  module->asked_ns = clock_now_ns();
  struct helper_request request = {
      inspect_for_frame, &inquiry->request, inquiry->size,
      helper_key(HELPER_KEY_VIEW, hash_u64(~module->mapped_device) ^ fs_view_pid(view)),
      helper_key(HELPER_KEY_VIEW, module->mapped_device)};
  int result = module->file.fd < 0
                   ? helper_call_start(&module->call, &request, module_inspected)
                   : module_file_call(&module->file, &module->call, &request, module_inspected);
  inquiry_free(inquiry);
  return result;
}

static int file_parse(struct module_file *file) {
  return file->elf ? 0 : elf_file_open_source(&file->source, &file->elf);
}

static int module_parse(struct module *module) {
  int result = file_parse(&module->file);
  int debug_result =
      result == 0 && module->debug_file.fd >= 0 ? file_parse(&module->debug_file) : 0;
  if (result == -EAGAIN || (debug_result == -EAGAIN && module_file_last_wait() == -EINPROGRESS))
    return module_file_last_wait();
  if (result < 0 || debug_result < 0)
    module_file_close(&module->debug_file);
  module->is_prepared = true;
  if (result == -ESTALE) {
    module_set_stale(module);
  } else if (result < 0) {
    module->is_data = result == -ENOEXEC && module->file.identity.size;
    module_set_missing(module, result);
  } else {
    module->build_id_size = module->file.elf->build_id_size;
    memcpy(module->build_id, module->file.elf->build_id, module->build_id_size);
  }
  return 0;
}

int module_prepare(struct module **reference, const struct fs_view *view, uint64_t address) {
  struct module *module = *reference;
  int result =
      module->inquiry && !helper_call_is_pending(&module->call) ? mapping_inspect(module) : 0;
  if (module->inquiry)
    return module_wait(module, result);
  if (module->same) {
    *reference = module_ref(module->same);
    module_unref(module);
    module = *reference;
  }
  if (!module->is_prepared && !module->is_inspected) {
    if (module->asker_pid && module->asker_pid != fs_view_pid(view) &&
        clock_now_ns() - module->asked_ns > module->patience_ns)
      helper_call_cancel(&module->call);
    // Once parsing has begun without the inspection, its answer could come too late.
    if (!helper_call_is_pending(&module->call) && !module->file.elf)
      result = module_inspect(module, view, address);
    if (!module->is_inspected && (helper_call_is_pending(&module->call) || module->file.fd < 0 ||
                                  !module_file_is_untouched(&module->file)))
      return module_wait(module, result);
  }
  module->is_prepared |= module->file.fd < 0;
  if (!module->is_prepared && (result = module_parse(module)) < 0)
    return result;
  if (module->file.elf && !module->table)
    module->table = unwind_table_new(module->file.elf, module->debug_file.elf);
  return 0;
}

static void member_inspected(struct helper_call *call, int result, struct helper_data *answer) {
  struct module *member = CONTAINER_OF(call, struct module, call);
  if (module_should_ask_again(member, result))
    return;
  const struct inspection *found = (const void *)answer->bytes.data;
  if (result < 0)
    module_set_missing(member, result);
  else
    module_file_adopt(&member->file, helper_fds_take(&answer->fds, 0), &found->file);
}

static int member_inspect(struct module *member, const struct module *archive,
                          const struct proc_mapping *mapping) {
  struct inquiry *inquiry = inquiry_new(&(struct fs_view){0}, mapping);
  if (!inquiry)
    return -ENOMEM;
  inquiry->request.known = archive->file.identity;
  int result = module_file_call(
      &archive->file, &member->call,
      &(struct helper_request){inspect_member, &inquiry->request, inquiry->size}, member_inspected);
  inquiry_free(inquiry);
  return result;
}

int module_find_member(struct module *archive, const struct proc_mapping *mapping,
                       struct module **found) {
  *found = NULL;
  // A memfd is a JIT compiler's, and searching it would only make its holes take memory.
  if (archive->file.fd < 0 || archive->file.identity.base || !mapping->offset ||
      text_starts_with(archive->path, "/memfd:"))
    return 0;
  struct module *member = archive->members;
  unsigned count = 0;
  for (; member && member->mapped_offset != mapping->offset; member = member->next_member)
    count++;
  if (!member) {
    if (count >= LIMIT_ARCHIVE_MEMBERS ||
        !(member = module_new(sonde_ModuleKind_MODULE_FILE, archive->path)))
      return 0;
    member->mapped_device = archive->mapped_device;
    member->mapped_offset = mapping->offset;
    member->next_member = archive->members;
    archive->members = member;
  }
  int result = 0;
  if (member->file.fd < 0 && !member->problem && !helper_call_is_pending(&member->call))
    result = member_inspect(member, archive, mapping);
  if (member->file.fd < 0 && !member->problem)
    return module_wait(member, result);
  *found = member->file.fd < 0 ? NULL : member;
  return 0;
}
