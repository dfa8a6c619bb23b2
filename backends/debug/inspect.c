// The requests that describe modules, functions and threads.
#include "backends/debug/requests.h"

#include "backends/debug/frames.h"
#include "backends/debug/functions.h"
#include "backends/debug/images.h"
#include "backends/debug/tracer_host.h"
#include "backends/debug/watcher.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <elf.h>
#include <errno.h>
#include <inttypes.h>

static void segments_describe(const struct image *image, sonde_DebugModulePage *page) {
  const struct elf_file *file = image->module->file.elf;
  if (!file)
    return;
  for (const Elf64_Phdr *header = file->segments; header < file->segments + file->segment_count;
       header++)
    if (header->p_type == PT_LOAD && page->segments_count < ARRAY_SIZE(page->segments))
      page->segments[page->segments_count++] = (sonde_DebugSegment){
          header->p_vaddr + image->bias, header->p_memsz, header->p_offset, header->p_flags};
}

static void function_describe(const struct function *function, uint64_t bias,
                              sonde_DebugFunction *out) {
  out->address = function->address + bias;
  out->size = function->size;
  TEXT_COPY(out->name, function->name);
  if (strlen(function->name) >= sizeof out->name)
    memcpy(out->name + sizeof out->name - sizeof "...", "...", sizeof "...");
  text_make_printable(out->name);
}

static bool page_add(void *context, const struct function *function) {
  sonde_DebugModulePage *page = context;
  function_describe(function, page->module.bias, &page->functions[page->functions_count++]);
  return page->functions_count < ARRAY_SIZE(page->functions);
}

int inspect_module(struct task *task, struct error *error) {
  const sonde_DebugModuleQuery *query = (const void *)task->request;
  const struct image *image = images_find(task->debuggee, query->module);
  // JIT code is in stacks, but is no image.
  const struct grant *grant = table_get(&task->watcher->grants, query->module);
  sonde_DebugModulePage page = {.has_module = true, .module.has_file = true};
  if (image) {
    image_describe(task->debuggee, image, &page.module);
    segments_describe(image, &page);
    uint64_t position = query->page;
    int result =
        query->with_functions ? functions_visit(image->module, &position, page_add, &page) : 0;
    if (result == -ENOMEM)
      return ERROR(error, result, "the agent ran out of memory");
    page.next_page = result ? position : 0;
  } else if (grant) {
    tracer_describe_module(grant->module, &page.module.file);
  } else {
    return ERROR(error, -ENOENT, "process %u has no module %u", query->pid, query->module);
  }
  debug_host->reply(task->call, &page);
  return 0;
}

int inspect_function(struct task *task, struct error *error) {
  const sonde_DebugFunctionQuery *query = (const void *)task->request;
  const struct image *image = images_find(task->debuggee, query->module);
  if (!image)
    return ERROR(error, -ENOENT, "process %u has no module %u", query->pid, query->module);
  struct function function;
  int result = functions_find(image->module, &task->progress, query->name,
                              query->address - image->bias, &function);
  if (result < 0)
    return ERROR(error, result, "the agent ran out of memory");
  if (!result && query->name[0])
    return ERROR(error, -ENOENT, "%s has no function '%s'", image->module->path, query->name);
  if (!result)
    return ERROR(error, -ENOENT, "%s has no function at 0x%" PRIx64, image->module->path,
                 query->address);
  sonde_DebugFunctionCode reply = {.has_function = true};
  function_describe(&function, image->bias, &reply.function);
  uint64_t left = function.size - MIN(query->offset, function.size);
  reply.code.size =
      (pb_size_t)sites_read(&task->debuggee->sites, reply.function.address + query->offset,
                            reply.code.bytes, (size_t)MIN(left, sizeof reply.code.bytes));
  debug_host->reply(task->call, &reply);
  return 0;
}

struct listing {
  uint32_t pid;
  const struct sonde_session *session;
  bool with_stacks;
  size_t next, count;
  uint32_t tids[];
};

static int listing_produce(void *context, struct buffer *out, struct error *error) {
  struct listing *listing = context;
  struct debuggee *debuggee = debuggee_current;
  if (listing->next == listing->count)
    return PUMP_DONE;
  if (!watcher_find(debuggee, listing->session))
    return ERROR(error, -ESRCH, "process %u has exited or been detached", listing->pid);
  struct invocation *thread = table_get(&debuggee->by_tid, listing->tids[listing->next]);
  if (thread) {
    sonde_DebugInvocation invocation = {0};
    if (frames_describe(thread, listing->with_stacks, &invocation) < 0)
      return PUMP_MORE;
    proc_comm_read(thread->tid, invocation.name, sizeof invocation.name);
    text_make_printable(invocation.name);
    record_append_message(out, sonde_DebugRecord_DEBUG_RECORD_INVOCATION,
                          sonde_DebugInvocation_fields, &invocation);
  }
  return ++listing->next < listing->count ? PUMP_MORE : PUMP_DONE;
}

static int tid_compare(const void *left, const void *right) {
  uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
  return (a > b) - (a < b);
}

int inspect_invocations(struct task *task, struct error *error) {
  const sonde_DebugInvocationQuery *query = (const void *)task->request;
  struct debuggee *debuggee = task->debuggee;
  struct invocation *only = NULL;
  int result = query->tid ? invocation_find(debuggee, query->tid, &only, error) : 0;
  if (result < 0)
    return result;
  struct listing *listing = malloc(sizeof *listing + debuggee->thread_count * sizeof(uint32_t));
  if (!listing)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  *listing = (struct listing){query->pid, debug_host->call_session(task->call), query->with_stacks};
  for (EACH(struct invocation, thread, &debuggee->invocations))
    if (thread->role == ROLE_THREAD && (!only || thread == only))
      listing->tids[listing->count++] = thread->tid;
  qsort(listing->tids, listing->count, sizeof *listing->tids, tid_compare);
  pump_start(debug_host, task->call, listing_produce, free, listing);
  return 0;
}
