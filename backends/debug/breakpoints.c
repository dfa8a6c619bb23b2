#include "backends/debug/breakpoints.h"

#include "backends/debug/events.h"
#include "backends/debug/functions.h"
#include "base/text.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <errno.h>
#include <inttypes.h>

// Limit: breakpoints in one process. Past it: refused.
#define LIMIT_DEBUG_BREAKPOINTS 1024U

// Every ELF loader calls this after it has mapped or unmapped modules.
static const char loader_hook[] = "_dl_debug_state";

static bool breakpoint_is_named(const struct breakpoint *breakpoint) {
  return breakpoint->module[0] || breakpoint->function[0];
}

static struct breakpoint *breakpoint_new(struct debuggee *debuggee, uint32_t owner,
                                         const char *module, const char *function) {
  size_t module_size = strlen(module) + 1, function_size = strlen(function) + 1;
  struct breakpoint *breakpoint = malloc(sizeof *breakpoint + module_size + function_size);
  if (!breakpoint)
    return NULL;
  char *text = (char *)(breakpoint + 1);
  *breakpoint =
      (struct breakpoint){.id = owner ? ++debuggee->last_breakpoint_id : UINT32_MAX,
                          .owner = owner,
                          .module = memcpy(text, module, module_size),
                          .function = memcpy(text + module_size, function, function_size)};
  list_append(&debuggee->breakpoints, &breakpoint->link);
  debuggee->breakpoint_count += owner != 0;
  return breakpoint;
}

static void breakpoint_unplace(struct debuggee *debuggee, struct breakpoint *breakpoint) {
  if (breakpoint->address && breakpoint->kind == sonde_DebugBreakpointKind_DEBUG_BREAK)
    sites_release(&debuggee->sites, breakpoint->address);
  for (size_t slot = 0; slot < CPU_WATCH_SLOTS; slot++)
    if (debuggee->watches[slot].id == breakpoint->id)
      debuggee->watches[slot] = (struct cpu_watch){0};
  breakpoint->address = breakpoint->search_position = breakpoint->searched_serial = 0;
}

void breakpoint_remove(struct debuggee *debuggee, struct breakpoint *breakpoint) {
  breakpoint_unplace(debuggee, breakpoint);
  debuggee->breakpoint_count -= breakpoint->owner != 0;
  list_remove(&breakpoint->link);
  free(breakpoint);
}

void breakpoints_remove_all(struct debuggee *debuggee) {
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints))
    breakpoint_remove(debuggee, breakpoint);
}

static void breakpoint_forget_place(struct debuggee *debuggee, struct breakpoint *breakpoint) {
  if (breakpoint_is_named(breakpoint))
    breakpoint_unplace(debuggee, breakpoint);
  else
    breakpoint_remove(debuggee, breakpoint);
}

void breakpoints_forget_image(struct debuggee *debuggee, const struct image *image) {
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints)) {
    breakpoint->search_position = 0;
    if (breakpoint->address >= image->code_start && breakpoint->address < image->code_end)
      breakpoint_forget_place(debuggee, breakpoint);
  }
}

void breakpoints_forget_program(struct debuggee *debuggee) {
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints))
    breakpoint_forget_place(debuggee, breakpoint);
}

bool breakpoints_has(const struct debuggee *debuggee, uint32_t owner, uint64_t address) {
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints))
    if (breakpoint->owner == owner && breakpoint->address == address &&
        breakpoint->kind == sonde_DebugBreakpointKind_DEBUG_BREAK)
      return true;
  return false;
}

static void breakpoint_describe(const struct debuggee *debuggee,
                                const struct breakpoint *breakpoint, sonde_DebugBreakpoint *out) {
  *out = (sonde_DebugBreakpoint){.pid = debuggee->pid,
                                 .id = breakpoint->id,
                                 .kind = breakpoint->kind,
                                 .module_address = breakpoint->module_address,
                                 .address = breakpoint->address,
                                 .size = breakpoint->size,
                                 .thread_only = breakpoint->thread_only,
                                 .hits = breakpoint->hits,
                                 .stops_early = breakpoint->stops_early};
  TEXT_COPY(out->module, breakpoint->module);
  TEXT_COPY(out->function, breakpoint->function);
}

static void breakpoint_placed(struct debuggee *debuggee, struct breakpoint *breakpoint,
                              uint64_t address) {
  breakpoint->address = address;
  if (!breakpoint->owner)
    return;
  sonde_DebugBreakpoint event;
  breakpoint_describe(debuggee, breakpoint, &event);
  events_send(debuggee, sonde_DebugRecord_DEBUG_RECORD_BREAKPOINT_RESOLVED,
              sonde_DebugBreakpoint_fields, &event);
}

static bool breakpoint_wants(const struct debuggee *debuggee, const struct breakpoint *breakpoint,
                             const struct image *image) {
  if (!breakpoint->owner)
    return image_is_loader(debuggee, image);
  // In another build, the same address may be in the middle of an instruction.
  const struct file_identity *first = &breakpoint->file, *file = &image->module->file.identity;
  if (breakpoint->module_address && first->size && !identity_has_same_content(first, file))
    return false;
  const char *path = image->module->path, *name = basename(path), *wanted = breakpoint->module;
  return !wanted[0] || strcmp(path, wanted) == 0 ||
         (text_starts_with(name, wanted) && strchr(".", name[strlen(wanted)]));
}

static int breakpoint_resolve(struct debuggee *debuggee, struct breakpoint *breakpoint) {
  for (EACH(struct image, image, &debuggee->images)) {
    if (image->serial <= breakpoint->searched_serial)
      continue;
    struct function function;
    function.address = breakpoint->module_address;
    function.is_local = false;
    int found = breakpoint_wants(debuggee, breakpoint, image);
    if (found && breakpoint->function[0])
      found = functions_find(image->module, &breakpoint->search_position, breakpoint->function, 0,
                             &function);
    if (found == -EAGAIN)
      return found;
    if (found == -ENOMEM)
      breakpoint->failure = found;
    // The dynamic loader has private copies of mmap and the like, and is there before libc is.
    if (found > 0 && breakpoint->owner && !breakpoint->module[0] && function.is_local &&
        debuggee->loader_bias && image_is_loader(debuggee, image))
      found = 0;
    breakpoint->searched_serial = image->serial;
    breakpoint->search_position = 0;
    uint64_t address = function.address + image->bias;
    if (found > 0 && images_at(debuggee, address) == image &&
        !images_is_shared_code(debuggee, address) &&
        (breakpoint->failure = sites_acquire(&debuggee->sites, address)) == 0) {
      breakpoint->file = image->module->file.identity;
      breakpoint_placed(debuggee, breakpoint, address);
      break;
    }
  }
  return 0;
}

static void loader_hook_update(struct debuggee *debuggee) {
  struct breakpoint *hook = NULL;
  bool is_wanted = false;
  for (EACH(struct watcher, watcher, &debuggee->watchers))
    is_wanted |= !watcher->is_detaching && !watcher->options.leave_loader;
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints)) {
    is_wanted |= breakpoint->owner != 0;
    if (!breakpoint->owner)
      hook = breakpoint;
  }
  if (is_wanted && !hook)
    breakpoint_new(debuggee, 0, "", loader_hook);
  else if (hook && !is_wanted)
    breakpoint_remove(debuggee, hook);
}

int breakpoints_resolve(struct debuggee *debuggee) {
  loader_hook_update(debuggee);
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints))
    if (!breakpoint->address && breakpoint->searched_serial != debuggee->last_image_serial &&
        breakpoint_resolve(debuggee, breakpoint) < 0)
      return -EAGAIN;
  return 0;
}

int breakpoints_take_site(struct debuggee *debuggee, uint64_t address, bool anywhere,
                          struct error *error) {
  bool is_code = images_is_code(debuggee, address);
  if (!is_code && images_invalidate(debuggee))
    return -EAGAIN;
  if (!is_code && !anywhere)
    return ERROR(error, -EINVAL, "there is no code at 0x%" PRIx64, address);
  if (images_is_shared_code(debuggee, address))
    return ERROR(error, -EINVAL,
                 "the code at 0x%" PRIx64 " is shared, so a breakpoint would harm others", address);
  int result = sites_acquire(&debuggee->sites, address);
  if (result == -EINVAL)
    return ERROR(error, result, "no instruction begins at 0x%" PRIx64, address);
  if (result == -ENOEXEC)
    return ERROR(error, -EOPNOTSUPP, "a 32-bit process can have no breakpoints on this CPU");
  if (result == -EFAULT)
    return ERROR(error, -EINVAL, "cannot write a breakpoint at 0x%" PRIx64, address);
  if (result < 0)
    return ERROR(error, -ENOSPC, "cannot keep a breakpoint at 0x%" PRIx64 ": %s", address,
                 strerror(-result));
  return 0;
}

static int watchpoint_place(struct debuggee *debuggee, const sonde_DebugBreakpoint *request,
                            uint32_t id, struct error *error) {
  uint32_t size = request->size;
  if (!size || size > 8 || (size & (size - 1)) || !request->address || request->address % size)
    return ERROR(
        error, -EINVAL,
        "a watchpoint covers 1, 2, 4 or 8 bytes, at an address that is a multiple of that");
  int result = sites_guard(&debuggee->sites);
  if (result < 0)
    return ERROR(error, -ENOSPC, "cannot start the watchdog process: %s", strerror(-result));
  for (size_t slot = 0; slot < CPU_WATCH_SLOTS; slot++)
    if (!debuggee->watches[slot].id) {
      debuggee->sites.table->has_watchpoints = true;
      debuggee->watch_failure = 0;
      debuggee->watches[slot] = (struct cpu_watch){
          request->address, id, (uint8_t)size,
          request->kind == sonde_DebugBreakpointKind_DEBUG_WATCH_ACCESS, request->stops_early};
      return 0;
    }
  return ERROR(error, -ENOSPC, "the CPU has only %d watchpoints", CPU_WATCH_SLOTS);
}

static int breakpoint_create(struct task *task, struct error *error) {
  const sonde_DebugBreakpoint *request = (const void *)task->request;
  struct debuggee *debuggee = task->debuggee;
  bool is_watch = request->kind != sonde_DebugBreakpointKind_DEBUG_BREAK;
  bool is_named = request->module[0] || request->function[0];
  if ((unsigned)request->kind > _sonde_DebugBreakpointKind_MAX || (is_watch && is_named) ||
      (is_named && request->address) ||
      (is_named && !request->function[0] == !request->module_address))
    return ERROR(error, -EINVAL,
                 "a breakpoint needs a function, a module and an address in it, or an address in "
                 "memory; a watchpoint needs the last");
  if (debuggee->breakpoint_count >= LIMIT_DEBUG_BREAKPOINTS)
    return ERROR(error, -ENOSPC, "a process can have at most %u breakpoints",
                 LIMIT_DEBUG_BREAKPOINTS);
  struct breakpoint *breakpoint =
      breakpoint_new(debuggee, task->watcher->bit, request->module, request->function);
  if (!breakpoint)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  breakpoint->kind = request->kind;
  breakpoint->module_address = request->module_address;
  breakpoint->size = is_watch ? request->size : 0;
  breakpoint->thread_only = request->thread_only;
  breakpoint->stops_early = is_watch && request->stops_early;
  int result = 0;
  if (is_watch)
    result = watchpoint_place(debuggee, request, breakpoint->id, error);
  else if (!is_named)
    result = breakpoints_take_site(debuggee, request->address, request->anywhere, error);
  else if (debuggee->scan_failure)
    debuggee->is_stale = true;
  else if (task->watcher->options.leave_loader)
    images_invalidate(debuggee);
  if (result < 0) {
    breakpoint_remove(debuggee, breakpoint);
    return result;
  }
  if (!is_named)
    breakpoint_placed(debuggee, breakpoint, request->address);
  task->progress = breakpoint->id;
  return -EAGAIN;
}

static struct breakpoint *breakpoint_find(const struct task *task, uint64_t id) {
  for (EACH(struct breakpoint, breakpoint, &task->debuggee->breakpoints))
    if (breakpoint->id == id && breakpoint->owner == task->watcher->bit)
      return breakpoint;
  return NULL;
}

// The reply waits until the name has been looked for, or every thread has the watchpoint.
int breakpoints_add_task(struct task *task, struct error *error) {
  struct debuggee *debuggee = task->debuggee;
  if (!task->progress)
    return breakpoint_create(task, error);
  struct breakpoint *breakpoint = breakpoint_find(task, task->progress);
  if (!breakpoint)
    return ERROR(error, -ESTALE, "the code at that address has just been unloaded");
  if (breakpoint->size && debuggee->watch_failure) {
    breakpoint_remove(debuggee, breakpoint);
    return ERROR(error, debuggee->watch_failure, "the kernel refused the watchpoint: %s",
                 strerror(-debuggee->watch_failure));
  }
  // Pending would say that the place is not loaded yet, and the program would run past it.
  int failure = breakpoint->failure ? breakpoint->failure : debuggee->scan_failure;
  if (!breakpoint->address && failure) {
    breakpoint_remove(debuggee, breakpoint);
    return ERROR(error, -ENOSPC, "cannot place the breakpoint: %s", strerror(-failure));
  }
  sonde_DebugBreakpoint reply;
  breakpoint_describe(debuggee, breakpoint, &reply);
  debug_host->reply(task->call, &reply);
  return 0;
}

int breakpoints_remove_task(struct task *task, struct error *error) {
  const sonde_DebugBreakpoint *request = (const void *)task->request;
  struct breakpoint *breakpoint = breakpoint_find(task, request->id);
  if (!breakpoint)
    return ERROR(error, -ENOENT, "this session has no breakpoint %u", request->id);
  breakpoint_remove(task->debuggee, breakpoint);
  debug_host->reply(task->call, NULL);
  return 0;
}

struct listing {
  uint32_t last_id;
};

static int listing_produce(void *context, struct buffer *out, struct error *error UNUSED) {
  struct listing *listing = context;
  const struct debuggee *debuggee = debuggee_current;
  if (!debuggee)
    return PUMP_DONE;
  for (EACH(struct breakpoint, breakpoint, &debuggee->breakpoints))
    if (breakpoint->owner && breakpoint->id > listing->last_id) {
      sonde_DebugBreakpoint record;
      breakpoint_describe(debuggee, breakpoint, &record);
      record_append_message(out, sonde_DebugRecord_DEBUG_RECORD_BREAKPOINT,
                            sonde_DebugBreakpoint_fields, &record);
      listing->last_id = breakpoint->id;
      return PUMP_MORE;
    }
  return PUMP_DONE;
}

int breakpoints_list_task(struct task *task, struct error *error) {
  struct listing *listing = calloc(1, sizeof *listing);
  if (!listing)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  pump_start(debug_host, task->call, listing_produce, free, listing);
  return 0;
}
