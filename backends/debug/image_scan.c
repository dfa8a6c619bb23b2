#include "backends/debug/image_scan.h"

#include "backends/debug/breakpoints.h"
#include "backends/debug/debug_system.h"
#include "backends/debug/events.h"
#include "base/array.h"
#include <elf.h>
#include <errno.h>

struct image_scan {
  struct code_map *code;
  struct maps maps;
};

static void code_map_free(struct code_map *code) {
  if (!code)
    return;
  tracker_free(code->tracker);
  free(code->shared);
  free(code);
}

static void scan_stop(struct debuggee *debuggee) {
  if (!debuggee->scan)
    return;
  code_map_free(debuggee->scan->code);
  maps_close(&debuggee->scan->maps);
  free(debuggee->scan);
  debuggee->scan = NULL;
}

static void read_auxiliary_vector(struct debuggee *debuggee, uint32_t tid) {
  Elf64_auxv_t entries[128];
  ssize_t size = debug_read_auxiliary_vector(tid, entries, sizeof entries);
  for (ssize_t i = 0; i < size / (ssize_t)sizeof *entries; i++) {
    if (entries[i].a_type == AT_BASE)
      debuggee->loader_bias = entries[i].a_un.a_val;
    if (entries[i].a_type == AT_ENTRY)
      debuggee->entry = entries[i].a_un.a_val;
  }
}

static int scan_start(struct debuggee *debuggee) {
  uint32_t tid = debuggee_live_tid(debuggee);
  struct image_scan *scan = debuggee->scan = malloc(sizeof *scan);
  if (!scan)
    return -ENOMEM;
  struct code_map *code = scan->code = calloc(1, sizeof *code);
  int result = maps_open(&scan->maps, tid);
  if (result < 0)
    return result;
  if (!code || !(code->tracker = tracker_new()))
    return -ENOMEM;
  // As after an exec, the tracker starts with no mappings, and waits to be told of them.
  tracker_rename(code->tracker, debuggee->pid, tid, "", true);
  code->thread = tracker_find_thread(code->tracker, tid);
  if (!debuggee->entry)
    read_auxiliary_vector(debuggee, tid);
  for (EACH(struct image, image, &debuggee->images))
    image->is_seen = false;
  return code->thread ? 0 : -ENOMEM;
}

static void image_note(struct debuggee *debuggee, struct module *module, uint64_t bias,
                       const struct proc_mapping *mapping) {
  for (EACH(struct image, image, &debuggee->images))
    if (image->module == module && image->bias == bias) {
      image->is_seen = true;
      image->code_end = MAX(image->code_end, mapping->end);
      return;
    }
  struct image *image = malloc(sizeof *image);
  if (!image) {
    debuggee->scan_failure = -ENOMEM;
    return;
  }
  *image = (struct image){.module = module_ref(module),
                          .serial = ++debuggee->last_image_serial,
                          .bias = bias,
                          .code_start = mapping->start,
                          .code_end = mapping->end,
                          .is_seen = true};
  list_append(&debuggee->images, &image->link);
}

static void scan_mapping(struct debuggee *debuggee, struct proc_mapping mapping) {
  struct code_map *code = debuggee->scan->code;
  if (!mapping.executable)
    return;
  // Left out, or it would pass for private code, which a breakpoint may be written to.
  if (mapping.is_shared &&
      ARRAY_RESERVE(code->shared, code->shared_capacity, code->shared_count + 1) < 0) {
    debuggee->scan_failure = -ENOMEM;
    return;
  }
  if (mapping.is_shared)
    code->shared[code->shared_count++] = (struct shared_range){mapping.start, mapping.end};
  tracker_map(code->tracker, debuggee->pid, code->thread->tid, &mapping);
  struct region *region = address_space_find(code->thread->process->space, mapping.start);
  if (tracker_dropped_mappings(code->tracker))
    debuggee->scan_failure = -ENOMEM;
  if (!region || !region->module)
    return;
  struct fs_view view = thread_fs_view(code->thread);
  if (module_prepare(&region->module, &view, mapping.start) < 0) {
    debuggee->scan_failure = -ENOMEM;
    return;
  }
  struct module *module = region->module;
  uint64_t bias = mapping.start - mapping.offset;
  if (module->problem || elf_file_bias(module->file.elf, mapping.start, mapping.end - mapping.start,
                                       mapping.offset, &bias))
    image_note(debuggee, module, bias, &mapping);
}

static void image_announce(struct debuggee *debuggee, struct image *image,
                           sonde_DebugRecord record) {
  sonde_DebugModule module;
  image_describe(debuggee, image, &module);
  events_send(debuggee, record, sonde_DebugModule_fields, &module);
}

static void image_unload(struct debuggee *debuggee, struct image *image) {
  breakpoints_forget_image(debuggee, image);
  if (image->is_announced)
    image_announce(debuggee, image, sonde_DebugRecord_DEBUG_RECORD_MODULE_UNLOADED);
  list_remove(&image->link);
  module_unref(image->module);
  free(image);
}

static void scan_finish(struct debuggee *debuggee) {
  code_map_free(debuggee->code);
  debuggee->code = debuggee->scan->code;
  debuggee->scan->code = NULL;
  for (EACH(struct image, image, &debuggee->images))
    if (!image->is_seen && !debuggee->scan_failure)
      image_unload(debuggee, image);
  for (EACH(struct image, image, &debuggee->images))
    if (!image->is_announced) {
      image->is_announced = true;
      events_grant(debuggee, image->module);
      image_announce(debuggee, image, sonde_DebugRecord_DEBUG_RECORD_MODULE_LOADED);
    }
}

int images_update(struct debuggee *debuggee) {
  // Until its exec, a launched program has only the modules of whatever started it.
  if (debuggee->awaits_exec)
    return 0;
  if (!debuggee->scan && debuggee->is_stale) {
    debuggee->is_stale = debuggee->has_run_since_scan = false;
    debuggee->scan_failure = scan_start(debuggee);
    if (debuggee->scan_failure)
      scan_stop(debuggee);
  }
  if (!debuggee->scan)
    return 0;
  for (struct proc_mapping mapping; maps_next(&debuggee->scan->maps, &mapping);) {
    scan_mapping(debuggee, mapping);
    if (debug_host->should_yield())
      return -EAGAIN;
  }
  // A thread that is exiting shows no mappings, which says nothing about the process.
  if (debuggee->scan->code->thread->process->space)
    scan_finish(debuggee);
  scan_stop(debuggee);
  return debuggee->is_stale ? -EAGAIN : 0;
}

void images_clear(struct debuggee *debuggee) {
  scan_stop(debuggee);
  for (EACH(struct image, image, &debuggee->images))
    image_unload(debuggee, image);
  code_map_free(debuggee->code);
  debuggee->code = NULL;
  debuggee->entry = 0;
  debuggee->is_stale = true;
}
