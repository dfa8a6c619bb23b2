#include "backends/probe/files.h"

#include "backends/probe/links.h"
#include "base/array.h"
#include "elf/symbols.h"
#include "loop/loop.h"
#include "profile/pipeline.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>

// Limit: searching one file for what to probe. Past it: the file has no probes.
#define LIMIT_PROBE_SEARCH_MS 20000U

int probe_file_call_with(struct probe_file *file, struct helper_call *call,
                         helper_procedure *procedure, const void *data, size_t size,
                         helper_handler *handler) {
  const struct module *module = file->module;
  struct helper_request request = {procedure, data, size, .deadline_ms = LIMIT_PROBE_SEARCH_MS};
  if (module->debug_file.fd < 0)
    return module_file_call(&module->file, call, &request, handler);
  int fd = fcntl(module->file.fd, F_DUPFD_CLOEXEC, 0);
  if (fd < 0)
    return -errno;
  helper_fds_add(&request.fds, fd);
  return module_file_call(&module->debug_file, call, &request, handler);
}

int probe_file_call(struct probe_file *file, helper_procedure *procedure, const void *data,
                    size_t size, helper_handler *handler) {
  return probe_file_call_with(file, &file->call, procedure, data, size, handler);
}

int probe_file_add_site(struct probe_file *file, struct probe_site site) {
  int result = file->site_count >= LIMIT_PROBE_FILE_SITES
                   ? -E2BIG
                   : ARRAY_RESERVE(file->sites, file->site_capacity, file->site_count + 1);
  if (result == 0)
    file->sites[file->site_count++] = site;
  return result;
}

void probe_file_done(struct probe_file *file) {
  struct prober *prober = file->prober;
  uint32_t groups = file->groups;
  for (; file->ready_count < file->site_count; file->ready_count++)
    file->groups |= 1U << file->sites[file->ready_count].group;
  prober->busy_files -= file->is_busy;
  file->is_busy = false;
  prober->has_changes = true;
  if (groups != file->groups)
    TABLE_FOR_EACH (entry, &prober->processes)
      probe_links_add(prober, entry->value);
  source_wake(prober->source);
}

void probe_file_reopen(struct probe_file *file) {
  file->prober->busy_files += !file->is_busy;
  file->is_busy = true;
}

static void process_drop(struct prober *prober, struct probe_process *process) {
  probe_links_drop(prober, process);
  table_remove(&prober->processes, process->pid);
  table_free(&process->files);
  free(process);
}

static struct probe_process *process_get(struct prober *prober, uint32_t pid) {
  static uint32_t serial;
  struct probe_process *process = table_get(&prober->processes, pid);
  if (process || prober->is_stopping || pid == (uint32_t)getpid())
    return process;
  process = prober->processes.count < LIMIT_PROBE_PROCESSES ? malloc(sizeof *process) : NULL;
  if (!process || table_put(&prober->processes, pid, process) < 0) {
    free(process);
    source_warn(prober->source, "probes_refused", 1);
    return NULL;
  }
  *process = (struct probe_process){pid, pid, ++serial, prober->settled_count};
  // Counted now, since it may be gone before any probe is attached.
  prober->late_count += prober->has_settled;
  return process;
}

void probe_files_add_sideband(struct prober *prober, const struct sideband *sideband) {
  struct probe_process *process = table_get(&prober->processes, sideband->pid);
  bool is_new = sideband->kind == SIDEBAND_FORK && sideband->pid == sideband->tid;
  if (process && is_new)
    process_drop(prober, process);
  // Its record can be read after the capture's end, when no process is added.
  prober->late_count += is_new && prober->is_stopping && prober->has_settled;
  if (sideband->kind == SIDEBAND_MAPS_LOST) {
    TABLE_FOR_EACH (entry, &prober->processes)
      ((struct probe_process *)entry->value)->is_unscanned = true;
  } else if (sideband->kind == SIDEBAND_EXIT) {
    if (process && sideband->pid == sideband->tid)
      process->may_have_exited = true;
  } else if ((is_new || sideband->kind == SIDEBAND_PROCESS ||
              (sideband->kind == SIDEBAND_MAP && sideband->mapping.inode)) &&
             (process = process_get(prober, sideband->pid))) {
    process->tid = sideband->tid;
    process->is_unscanned = true;
  }
}

// Sets the offset of the function that a dynamic loader calls for debuggers, or leaves it 0.
static int find_loader_site(const struct elf_file *elf, uint64_t *offset) {
  Elf64_Sym found = {0};
  uint64_t position = 0;
  struct elf_part part;
  int result;
  do
    result =
        elf_symbols_find(elf, SHT_DYNSYM, &(const char *){"_dl_debug_state"}, 1, &position, &found);
  while (result == -EINPROGRESS);
  if (ELF64_ST_TYPE(found.st_info) == STT_FUNC && elf_file_part_at(elf, found.st_value, &part))
    *offset = part.bytes.offset;
  return result == -EAGAIN ? module_file_last_wait() : 0;
}

// Leaves `*found` NULL for a module that cannot have probes.
static int file_get(struct prober *prober, struct module *module, struct probe_file **found) {
  const struct elf_file *elf = module->file.elf;
  if ((*found = table_get(&prober->files, module->id)) ||
      module->kind != sonde_ModuleKind_MODULE_FILE || !elf || module->path[0] == '[' ||
      elf->header.e_machine != ARCH_ELF_MACHINE)
    return 0;
  uint64_t loader_offset = 0;
  // The loader needs no other file, and the names of a large library take long to search.
  uint64_t needed = 0;
  int result = prober->mode->holds_loading
                   ? elf_file_dynamic_values(elf, &(uint64_t){DT_NEEDED}, 1, &needed)
                   : -ENOENT;
  if (result == -EAGAIN)
    return module_file_last_wait();
  if (result == 0 && !needed && (result = find_loader_site(elf, &loader_offset)) < 0)
    return result;
  struct probe_file *file = malloc(sizeof *file);
  if (!file || table_put(&prober->files, module->id, file) < 0) {
    free(file);
    return -ENOMEM;
  }
  *file = (struct probe_file){prober, module_ref(module), .is_busy = true};
  prober->busy_files++;
  if (loader_offset)
    probe_file_add_site(file, (struct probe_site){loader_offset, .group = PROBE_HOLD_GROUP});
  prober->mode->file_found(prober, *found = file);
  return 0;
}

int probe_files_add(struct prober *prober, uint32_t pid, struct module **reference,
                    const struct fs_view *view, uint64_t address) {
  struct probe_process *process = process_get(prober, pid);
  struct probe_file *file = NULL;
  int result = module_prepare(reference, view, address);
  if (result == 0)
    result = file_get(prober, *reference, &file);
  if (result == 0 && file && process && !table_get(&process->files, file->module->id) &&
      (result = table_put(&process->files, file->module->id, file)) == 0 && file->groups)
    probe_links_add(prober, process);
  if (result == -EINPROGRESS || result == -EAGAIN)
    return result;
  if (result < 0)
    source_warn(prober->source, "probes_refused", 1);
  return 0;
}

static int process_scan(struct prober *prober, struct probe_process *process) {
  struct tracker *tracker = prober->source->tracker;
  struct thread *thread = tracker_find_thread(tracker, process->tid);
  if (!thread && !(thread = tracker_find_thread(tracker, process->pid)))
    return 0;
  int result = tracker_load(tracker, thread);
  if (result < 0)
    return result == -ETIMEDOUT ? -EINPROGRESS : result;
  struct fs_view view = thread_fs_view(thread);
  bool is_held = false;
  for (const struct region *region = address_space_next(thread->process->space, 0); region;
       region = address_space_next(thread->process->space, region->unwind.end)) {
    if (!region->module || region->is_anonymous)
      continue;
    const struct probe_file *known =
        table_get(&process->files, (region->module->same ?: region->module)->id);
    is_held |= known && known->groups >> PROBE_HOLD_GROUP;
    if (known)
      continue;
    struct module *module = module_ref(region->module);
    size_t count = process->files.count;
    int added = probe_files_add(prober, process->pid, &module, &view, region->unwind.start);
    module_unref(module);
    if (added == -EAGAIN || (count != process->files.count && loop_should_yield()))
      return -EAGAIN;
    result = added < 0 ? added : result;
  }
  process->is_held = is_held;
  return result;
}

int probe_files_scan(struct prober *prober) {
  int result = 0;
  struct probe_process *gone = NULL;
  TABLE_FOR_EACH (entry, &prober->processes) {
    struct probe_process *process = entry->value;
    // The other threads can outlive the first.
    if (!gone && process->may_have_exited && kill((pid_t)process->pid, 0) < 0 && errno == ESRCH) {
      gone = process;
    } else if (process->is_unscanned) {
      int scanned = process_scan(prober, process);
      if (scanned == -EAGAIN)
        return scanned;
      process->is_unscanned = scanned < 0;
      result = scanned < 0 ? scanned : result;
    }
  }
  if (gone)
    process_drop(prober, gone);
  return gone ? -EAGAIN : result;
}

void probe_files_drop_processes(struct prober *prober) {
  for (struct table_entry *entry; (entry = table_next(&prober->processes, NULL));)
    process_drop(prober, entry->value);
  TABLE_FOR_EACH (entry, &prober->files)
    helper_call_cancel(&((struct probe_file *)entry->value)->call);
}

void probe_files_free(struct prober *prober) {
  TABLE_FOR_EACH (entry, &prober->files) {
    struct probe_file *file = entry->value;
    module_unref(file->module);
    free(file->sites);
    free(file->data);
    free(file);
  }
  table_free(&prober->files);
  table_free(&prober->processes);
  table_free(&prober->links);
}
