#include "backends/probe/latency/sites.h"

#include "backends/probe/exits.h"
#include "backends/probe/latency/shared.h"
#include "backends/probe/references.h"
#include "base/text.h"
#include <errno.h>

// Limit: what one request reads of a file to probe functions' direct callers at once. Past it:
// callers are learned from their calls.
#define LIMIT_LATENCY_CALLER_SEARCH_BYTES (32 * MIB)
// Limit: the same, where that would only make calls cheaper. Past it: only once they are busy.
#define LIMIT_LATENCY_SAVING_SEARCH_BYTES (8 * MIB)
// Limit: direct calls of a function whose probes replace those of its return instructions from the
// start. Past it: only once it is busy.
#define LIMIT_LATENCY_EARLY_CALLERS 16U
// Limit: direct calls in a file that get perf events at once. Past it: all are learned from their
// calls.
#define LIMIT_LATENCY_EVENT_CALLERS 8U

// The sites after a function's direct calls.
struct callers {
  struct nearby_site sites[LIMIT_PROBE_DIRECT_CALLS];
  size_t count;
  bool is_complete; // each has one, and nothing else in the file leads to the function
  bool is_closed;   // nor can another file, and they are few
};

struct finding {
  uint64_t read_bytes, saving_bytes;
  const struct sites_request *request;
  struct code_file file;
  struct function_shape shape;
  sonde_LatencyAdded added;
  struct buffer exits, entries;
  bool is_called[pb_arraysize(sonde_LatencyFunctions, functions)];
};

static void site_add(struct buffer *out, struct nearby_site place, uint64_t cookie, uint8_t group) {
  struct probe_site site = {place.offset,
                            cookie | (uint64_t)place.skipped_bytes << SITE_SKIPPED_SHIFT |
                                (uint64_t)place.frame_bytes << SITE_FRAME_SHIFT,
                            group};
  buffer_append(out, &site, sizeof site);
}

static void add_sites(struct finding *finding, const sonde_LatencyFunction *function,
                      bool is_closed) {
  const struct function_shape *shape = &finding->shape;
  uint64_t common = function->number | (shape->is_go ? SITE_IS_GO : 0U);
  bool is_callee = function->role == sonde_LatencyRole_LATENCY_TAIL_CALLEE;
  uint64_t entry = common | SITE_ENTRY | (shape->may_loop ? SITE_MAY_LOOP : 0U) |
                   (function->role == sonde_LatencyRole_LATENCY_PART ? SITE_IS_PART : 0U) |
                   (shape->has_unknown_exits || is_closed ? SITE_LEARNS_CALLERS : 0U);
  for (const struct function_exit *exit = shape->exits;
       !is_closed && exit < shape->exits + shape->exit_count; exit++) {
    entry |= exit->is_shared ? SITE_LEARNS_CALLERS : 0U;
    // Two probes of one instruction would run in no certain order.
    if (!is_callee && exit->offset == shape->quick_entry.offset)
      entry |= SITE_RETURN;
    else
      site_add(&finding->exits, (struct nearby_site){exit->offset}, common | SITE_RETURN,
               is_callee || exit->is_shared ? LATENCY_SHARED_GROUP
                                            : latency_return_group(function->number));
  }
  if (!is_callee)
    site_add(&finding->entries, shape->quick_entry, entry, latency_group(function->number));
}

static void add_caller_sites(struct finding *finding, const struct callers *callers,
                             uint64_t cookie) {
  for (size_t i = 0; i < callers->count; i++)
    site_add(&finding->exits, callers->sites[i], cookie, latency_group(cookie & SITE_NUMBER_MASK));
}

// Bytes that only look like the call are found out by walking their function.
static void find_callers(struct finding *finding, uint64_t address, bool only_if_closed,
                         struct callers *callers) {
  struct references references;
  uint64_t *read_bytes = only_if_closed ? &finding->saving_bytes : &finding->read_bytes;
  if (references_find(&finding->file, address, only_if_closed, &references, read_bytes) < 0 ||
      (finding->request->uses_events && references.count > LIMIT_LATENCY_EVENT_CALLERS))
    return;
  bool may_close = !references.has_others && !references.is_exported &&
                   references.count - 1 < LIMIT_LATENCY_EARLY_CALLERS;
  if (only_if_closed && !may_close)
    return;
  callers->count = code_file_find_resumptions(&finding->file, references.returns, references.count,
                                              callers->sites);
  callers->is_complete =
      callers->count == references.count && !references.has_more && !references.has_others;
  callers->is_closed = may_close && callers->is_complete;
}

static int add_callers(struct finding *finding) {
  const struct sites_request *request = finding->request;
  struct callers callers = {0};
  uint64_t offset = request->return_offset, bias;
  if (request->callee_address)
    find_callers(finding, request->callee_address, false, &callers);
  else
    callers.count =
        elf_file_bias(finding->file.elf, offset, 1, offset, &bias) &&
        code_file_find_resumptions(&finding->file, &(uint64_t){offset - bias}, 1, callers.sites);
  add_caller_sites(finding, &callers, request->caller_cookie);
  return !request->callee_address || (callers.is_complete && callers.count <= LIMIT_LATENCY_CALLERS)
             ? 0
             : -E2BIG;
}

// A part that its function calls, and does not jump to, would count that call a second time.
static void note_called_parts(struct finding *finding, uint32_t number) {
  const sonde_LatencyFunctions *wanted = &finding->request->wanted;
  for (size_t i = 0; i < wanted->functions_count; i++)
    for (size_t j = 0; wanted->functions[i].number == number && j < finding->shape.call_count; j++)
      finding->is_called[i] |= wanted->functions[i].address == finding->shape.calls[j];
}

static void add_import(struct finding *finding, const sonde_LatencyFunction *stub) {
  struct callers callers = {0};
  if (finding->read_bytes < LIMIT_LATENCY_CALLER_SEARCH_BYTES)
    find_callers(finding, stub->address, false, &callers);
  add_caller_sites(finding, &callers, stub->number | SITE_IN_CALLER);
}

static void add_function(struct finding *finding, const sonde_LatencyFunction *function) {
  sonde_LatencyAdded *added = &finding->added;
  const struct function_shape *shape = &finding->shape;
  const char *problem = function_shape_find(&finding->file, function->address, &finding->shape);
  if (problem) {
    if (function->role == sonde_LatencyRole_LATENCY_FUNCTION) {
      added->refusals[added->refusals_count].number = function->number;
      TEXT_COPY(added->refusals[added->refusals_count].reason, problem);
      added->refusals_count++;
    }
    return;
  }
  // Callers see a call end however it leaves, and on x86-64 for far less than a stepped return.
  struct callers callers = {0};
  bool is_needed = shape->has_unknown_exits;
  if (function->role == sonde_LatencyRole_LATENCY_FUNCTION &&
      (is_needed ? finding->read_bytes < LIMIT_LATENCY_CALLER_SEARCH_BYTES
                 : !shape->is_go && finding->saving_bytes + finding->file.table->code_size <
                                        LIMIT_LATENCY_SAVING_SEARCH_BYTES))
    find_callers(finding, function->address, !is_needed, &callers);
  // Go also finds functions by their offsets.
  callers.is_closed &= !shape->is_go;
  add_sites(finding, function, callers.is_closed);
  if (is_needed || callers.is_closed)
    add_caller_sites(finding, &callers,
                     function->number | SITE_IN_CALLER | (shape->is_go ? SITE_IS_GO : 0U));
  if (function->role == sonde_LatencyRole_LATENCY_FUNCTION && is_needed && !callers.is_closed)
    added->unfollowed[added->unfollowed_count++] = function->number;
  if (function->role == sonde_LatencyRole_LATENCY_FUNCTION)
    note_called_parts(finding, function->number);
  for (size_t i = 0;
       !callers.is_closed && i < shape->stub_count && added->stubs_count < ARRAY_SIZE(added->stubs);
       i++)
    added->stubs[added->stubs_count++] = (sonde_LatencyFunction){
        function->number, shape->stubs[i], sonde_LatencyRole_LATENCY_TAIL_CALLEE};
}

int latency_find_sites(struct helper_data *request, struct helper_data *answer) {
  const struct sites_request *asked = (const void *)request->bytes.data;
  AUTO_FREE struct finding *finding = calloc(1, sizeof *finding);
  if (!finding)
    return -ENOMEM;
  finding->request = asked;
  int result = code_file_open(&finding->file, &request->fds);
  for (int is_part = 0; result == 0 && is_part < 2; is_part++)
    for (size_t i = 0; i < asked->wanted.functions_count; i++) {
      const sonde_LatencyFunction *function = &asked->wanted.functions[i];
      if ((function->role == sonde_LatencyRole_LATENCY_PART) == is_part &&
          !(is_part && finding->is_called[i]))
        (function->role == sonde_LatencyRole_LATENCY_IMPORT ? add_import : add_function)(finding,
                                                                                         function);
    }
  if (result == 0 && asked->caller_cookie)
    result = add_callers(finding);
  buffer_append(&answer->bytes, &finding->added, offsetof(struct sites_answer, sites));
  buffer_append(&answer->bytes, finding->exits.data, finding->exits.size);
  buffer_append(&answer->bytes, finding->entries.data, finding->entries.size);
  if (finding->exits.failed || finding->entries.failed)
    result = -ENOMEM;
  buffer_free(&finding->exits);
  buffer_free(&finding->entries);
  code_file_close(&finding->file);
  return result;
}
