#include "debug/backtrace.h"

#include "base/array.h"
#include "base/text.h"
#include <errno.h>
#include <inttypes.h>

int backtrace_begin(struct backtrace *trace, const sonde_DebugInvocation *invocation,
                    size_t capacity) {
  *trace = (struct backtrace){.tid = invocation->tid,
                              .state = invocation->state,
                              .is_job_stopped = invocation->is_job_stopped};
  TEXT_COPY(trace->name, invocation->name);
  TEXT_COPY(trace->truncation, invocation->truncation);
  text_make_printable(trace->name);
  text_make_printable(trace->truncation);
  trace->frames = calloc(capacity + 1, sizeof *trace->frames);
  return trace->frames ? 0 : -ENOMEM;
}

int backtrace_decode(struct backtrace *trace, struct debugger *debugger,
                     const sonde_DebugInvocation *invocation) {
  if (backtrace_begin(trace, invocation, invocation->frames.size / 2U) < 0)
    return -ENOMEM;
  struct cursor bytes = cursor_make(invocation->frames.bytes, invocation->frames.size);
  while (cursor_left(&bytes)) {
    uint64_t id = cursor_varint(&bytes), address = cursor_varint(&bytes);
    if (bytes.failed)
      return -EPROTO;
    trace->frames[trace->count++] = (struct debug_frame){debugger_module(debugger, id), address};
  }
  return 0;
}

void backtrace_free(struct backtrace *trace) {
  free(trace->frames);
  *trace = (struct backtrace){0};
}

struct fetch {
  struct backtraces *traces;
  struct debugger *debugger;
};

static int fetch_take(void *context, uint64_t type, struct cursor payload) {
  const struct fetch *fetch = context;
  struct backtraces *traces = fetch->traces;
  sonde_DebugInvocation invocation;
  if (type != sonde_DebugRecord_DEBUG_RECORD_INVOCATION)
    return 0;
  if (!record_decode(payload, sonde_DebugInvocation_fields, &invocation))
    return -EPROTO;
  if (ARRAY_RESERVE(traces->all, traces->capacity, traces->count + 1) < 0)
    return -ENOMEM;
  return backtrace_decode(&traces->all[traces->count++], fetch->debugger, &invocation);
}

int backtraces_fetch(struct backtraces *traces, struct debugger *debugger, uint32_t tid) {
  return debugger_list(debugger, sonde_DebugMethod_DEBUG_LIST_INVOCATIONS,
                       &(sonde_DebugInvocationQuery){.tid = tid, .with_stacks = true}, fetch_take,
                       &(struct fetch){traces, debugger});
}

void backtraces_free(struct backtraces *traces) {
  for (size_t i = 0; i < traces->count; i++)
    backtrace_free(&traces->all[i]);
  free(traces->all);
  *traces = (struct backtraces){0};
}

size_t frame_names(const struct debug_frame *frame, struct frame_name *names, size_t capacity) {
  if (!frame->function.name)
    return debug_module_name(frame->module, frame->address, names, capacity);
  names[0] = (struct frame_name){
      .name = frame->function.name, .file = frame->function.file, .line = (uint32_t)frame->address};
  return 1;
}

// "name at file:line (module)", with nothing in it that could drive a terminal.
static void frame_write_name(const struct debug_frame *frame, const struct frame_name *name,
                             struct buffer *out) {
  size_t start = out->size;
  buffer_append_text(out, name->name);
  if (name->line)
    buffer_printf(out, " at %s:%u", basename(name->file), name->line);
  if (frame->module && !frame->function.name)
    buffer_printf(out, " (%s)", basename(frame->module->described.file.path));
  buffer_text(out);
  if (!out->failed && out->size > start)
    text_make_printable((char *)out->data + start);
}

void frame_write(const struct debug_frame *frame, struct buffer *out) {
  struct frame_name names[LIMIT_DEBUG_INLINED_CALLS];
  frame_names(frame, names, ARRAY_SIZE(names));
  frame_write_name(frame, names, out);
}

void backtrace_write(const struct backtrace *trace, struct buffer *out) {
  for (size_t number = 0; number < trace->count; number++) {
    const struct debug_frame *frame = &trace->frames[number];
    struct frame_name names[LIMIT_DEBUG_INLINED_CALLS];
    size_t count = frame_names(frame, names, ARRAY_SIZE(names));
    uint64_t pc = frame->address + (frame->module ? frame->module->described.bias : 0) + !!number;
    for (size_t i = 0; i < count; i++) {
      if (frame->function.name)
        buffer_printf(out, "  #%-2zu %14s ", number, "");
      else
        buffer_printf(out, "  #%-2zu 0x%012" PRIx64 " ", number, pc);
      frame_write_name(frame, &names[i], out);
      buffer_append_text(out, i + 1 < count ? " [inlined]\n" : "\n");
    }
  }
  if (trace->truncation[0])
    buffer_printf(out, "  [truncated: %s]\n", trace->truncation);
}

const char *backtrace_remark(const struct backtrace *trace) {
  if (trace->state == sonde_DebugState_DEBUG_BLOCKED)
    return " [blocked in the kernel]";
  if (trace->state == sonde_DebugState_DEBUG_RUNNING)
    return " [running]";
  return trace->is_job_stopped ? " [stopped by a signal]" : "";
}
