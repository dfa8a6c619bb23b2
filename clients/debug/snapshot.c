#include "debug/snapshot.h"

#include "base/array.h"
#include "base/text.h"
#include <errno.h>

static int other_read(void *context, uint64_t type, struct cursor payload) {
  struct process_snapshot *snapshot = context;
  sonde_DebugBias bias;
  switch (type) {
  case sonde_DebugStacksRecord_DEBUG_STACKS_PROCESS:
    return record_decode(payload, sonde_DebugContext_fields, &snapshot->debugger.context) ? 0
                                                                                          : -EPROTO;
  case sonde_DebugStacksRecord_DEBUG_STACKS_THREAD:
    return record_decode(payload, sonde_DebugInvocation_fields, &snapshot->thread) ? 0 : -EPROTO;
  case sonde_DebugStacksRecord_DEBUG_STACKS_BIAS:
    if (!record_decode(payload, sonde_DebugBias_fields, &bias))
      return -EPROTO;
    return bias.bias ? table_put(&snapshot->biases, bias.module, (void *)(uintptr_t)bias.bias) : 0;
  default:
    return 0;
  }
}

// The debugger's modules are kept in the decoder's order.
static int modules_update(struct process_snapshot *snapshot) {
  struct debugger *debugger = &snapshot->debugger;
  while (debugger->module_count < snapshot->decoder.module_count) {
    const struct recorded_module *recorded = &snapshot->decoder.modules[debugger->module_count];
    if (ARRAY_RESERVE(debugger->modules, debugger->module_capacity, debugger->module_count + 1) < 0)
      return -ENOMEM;
    struct debug_module *module =
        debug_module_from_recorded(debugger->client, recorded, debugger->symbols);
    if (!module)
      return -ENOMEM;
    module->described.bias = (uintptr_t)table_get(&snapshot->biases, recorded->id);
    debugger->modules[debugger->module_count++] = module;
  }
  return 0;
}

static struct debug_frame frame_make(const struct process_snapshot *snapshot,
                                     struct recorded_frame recorded) {
  struct debug_frame frame = {
      recorded.module ? snapshot->debugger.modules[recorded.module - 1] : NULL, recorded.address};
  if (frame.module && frame.module->described.file.kind == sonde_ModuleKind_MODULE_RUNTIME) {
    memcpy(
        &frame.function,
        interner_key(&snapshot->decoder.functions, (uint32_t)(frame.address >> RUNTIME_LINE_BITS)),
        sizeof frame.function);
    frame.address %= 1U << RUNTIME_LINE_BITS;
  }
  return frame;
}

static int sample_take(void *context, const struct decoded_sample *sample) {
  struct process_snapshot *snapshot = context;
  const struct profile_decoder *decoder = &snapshot->decoder;
  struct backtraces *traces = &snapshot->traces;
  size_t count = 0;
  for (uint32_t at = sample->stack; at < DECODED_TRUNCATED_ROOT; at = decoder->stacks[at].caller)
    count++;
  if (modules_update(snapshot) < 0 ||
      ARRAY_RESERVE(traces->all, traces->capacity, traces->count + 1) < 0)
    return -ENOMEM;
  TEXT_COPY(snapshot->thread.name, decoder->threads[sample->thread].identity.comm);
  struct backtrace *trace = &traces->all[traces->count++];
  if (backtrace_begin(trace, &snapshot->thread, count) < 0)
    return -ENOMEM;
  for (uint32_t at = sample->stack; at < DECODED_TRUNCATED_ROOT; at = decoder->stacks[at].caller)
    trace->frames[trace->count++] = frame_make(snapshot, decoder->stacks[at].frame);
  return 0;
}

static int bytes_received(void *context, const uint8_t *data, size_t size) {
  return profile_decoder_feed(context, data, size);
}

// An agent that lacks the method can still stop the whole process, which need not wait for names.
static int take_by_attaching(struct process_snapshot *snapshot, uint32_t pid) {
  struct debugger *debugger = &snapshot->debugger;
  debugger->options.leave_loader = true;
  int result = debugger_attach(debugger, pid);
  if (result == 0)
    result = backtraces_fetch(&snapshot->traces, debugger, 0);
  return result < 0 ? result : debugger_detach(debugger);
}

int process_snapshot_take(struct process_snapshot *snapshot, uint32_t pid) {
  struct debugger *debugger = &snapshot->debugger;
  sonde_ProfileStarted started;
  sonde_ProfileTotals totals = {0};
  snapshot->decoder = (struct profile_decoder){sample_take, snapshot, other_read, snapshot};
  struct client_call call = {.service = "debug",
                             .method = sonde_DebugMethod_DEBUG_STACKS,
                             .request_type = sonde_DebugStacks_fields,
                             .request = &(sonde_DebugStacks){pid, snapshot->force_stop},
                             .reply_type = sonde_ProfileStarted_fields,
                             .reply = &started,
                             .end_type = sonde_ProfileTotals_fields,
                             .end = &totals,
                             .received = bytes_received,
                             .context = &snapshot->decoder};
  int result = client_call(debugger->client, &call);
  if (result == -ENOSYS)
    return take_by_attaching(snapshot, pid);
  debugger->error = call.error;
  if (result < 0)
    return result;
  // A thread whose sample finds no room in a ring is sampled again.
  for (size_t i = 0; i < totals.lost_count; i++)
    if (strcmp(totals.lost[i].reason, "ring_full") != 0)
      return ERROR(&debugger->error, -ENOMEM, "the agent ran out of memory");
  if (strcmp(totals.end_reason, "stopped") == 0)
    return ERROR(&debugger->error, -ECANCELED, "the agent is shutting down");
  return snapshot->traces.count ? 0 : ERROR(&debugger->error, -ESRCH, "process %u has exited", pid);
}

void process_snapshot_free(struct process_snapshot *snapshot) {
  backtraces_free(&snapshot->traces);
  debugger_free(&snapshot->debugger);
  profile_decoder_free(&snapshot->decoder);
  table_free(&snapshot->biases);
}
