#include "backends/probe/latency/sites.h"

#include "backends/probe/exits.h"
#include "backends/probe/latency/shared.h"
#include "base/text.h"
#include <errno.h>

struct finding {
  const struct sites_request *request;
  struct code_file file;
  struct function_shape shape;
  sonde_LatencyAdded added;
  struct buffer exits, entries;
  bool is_called[pb_arraysize(sonde_LatencyFunctions, functions)];
};

static struct probe_site site_make(uint64_t offset, uint64_t cookie) {
  return (struct probe_site){offset, cookie | (offset & SITE_PLACE_MASK) << SITE_PLACE_SHIFT,
                             latency_group(cookie & SITE_NUMBER_MASK)};
}

static void add_sites(struct finding *finding, const sonde_LatencyFunction *function) {
  const struct function_shape *shape = &finding->shape;
  uint64_t common = function->number | (shape->is_go ? SITE_IS_GO : 0U);
  bool has_entry = function->role != sonde_LatencyRole_LATENCY_TAIL_CALLEE;
  bool is_callee = !has_entry;
  bool learns = shape->has_unknown_exits ||
                (shape->exit_count && shape->exits[shape->exit_count - 1].is_shared);
  uint64_t entry =
      common | SITE_ENTRY | (learns ? SITE_LEARNS_CALLERS : 0U) |
      (shape->may_loop || function->role == sonde_LatencyRole_LATENCY_PART ? SITE_MAY_LOOP : 0U);
  for (const struct function_exit *exit = shape->exits; exit < shape->exits + shape->exit_count;
       exit++) {
    // Two probes of one instruction run in no certain order.
    bool is_entry = has_entry && exit->offset == shape->entry_offset;
    struct probe_site site =
        site_make(exit->offset, (is_entry ? entry : common) | SITE_RETURN |
                                    (exit->is_plain ? SITE_IS_PLAIN_RETURN : 0U));
    site.is_emulated = exit->is_plain && finding->request->emulates_returns;
    if (is_callee || exit->is_shared)
      site.group = LATENCY_SHARED_GROUP;
    buffer_append(&finding->exits, &site, sizeof site);
    has_entry &= !is_entry;
  }
  struct probe_site site = site_make(shape->entry_offset, entry);
  if (has_entry)
    buffer_append(&finding->entries, &site, sizeof site);
}

// A part that its function calls, and does not jump to, would count that call a second time.
static void note_called_parts(struct finding *finding, uint32_t number) {
  const sonde_LatencyFunctions *wanted = &finding->request->wanted;
  for (size_t i = 0; i < wanted->functions_count; i++)
    for (size_t j = 0; wanted->functions[i].number == number && j < finding->shape.call_count; j++)
      finding->is_called[i] |= wanted->functions[i].address == finding->shape.calls[j];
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
  add_sites(finding, function);
  if (function->role == sonde_LatencyRole_LATENCY_FUNCTION)
    note_called_parts(finding, function->number);
  for (size_t i = 0; i < shape->stub_count && added->stubs_count < ARRAY_SIZE(added->stubs); i++)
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
        add_function(finding, function);
    }
  struct probe_site caller = site_make(asked->caller_offset, asked->caller_cookie);
  if (result == 0 && caller.offset && code_file_is_return_site(&finding->file, caller.offset))
    buffer_append(&finding->exits, &caller, sizeof caller);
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
