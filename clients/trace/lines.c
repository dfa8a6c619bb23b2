// The formats with one event on each line: text, and JSON Lines.
#include "base/clock.h"
#include "base/text.h"
#include "trace/json_fields.h"
#include "trace/writer.h"
#include <inttypes.h>

struct text_state {
  struct trace_seq details; // zeroed until first used
  struct buffer event;
};

// libtraceevent follows the kernel's recipe, but trusts the event: give it only one whose fields
// are all there, and whose last string is sure to end.
static void put_details(struct trace_writer *writer, const struct trace_event *event) {
  struct text_state *state = writer->state;
  struct buffer *out = &writer->file.pending;
  buffer_clear(&state->event);
  buffer_append(&state->event, event->data, event->size);
  buffer_append(&state->event, &(uint64_t){0}, sizeof(uint64_t));
  if ((unsigned)event->type->parsed->flags & TEP_EVENT_FL_FAILED || state->event.failed ||
      !event_type_fits(event->type, event->data, event->size)) {
    json_put_fields(out, event->type, event->data, event->size);
    return;
  }
  if (!state->details.buffer)
    trace_seq_init(&state->details);
  trace_seq_reset(&state->details);
  struct tep_record record = {.ts = event->time_ns,
                              .size = (int)event->size,
                              .data = state->event.data,
                              .cpu = (int)event->cpu};
  tep_print_event(writer->decoder->tep, &state->details, &record, "%s", TEP_PRINT_INFO);
  if (state->details.state != TRACE_SEQ__GOOD) {
    out->failed = true;
    return;
  }
  trace_seq_terminate(&state->details);
  buffer_append_text(out, text_trim(state->details.buffer));
}

static void text_event(struct trace_writer *writer, const struct trace_event *event) {
  struct buffer *out = &writer->file.pending;
  size_t start = out->size;
  buffer_printf(out, "%16s-%-7u [%03u] %6" PRIu64 ".%09" PRIu64 ": %s: ", event->thread->comm,
                event->thread->tid, event->cpu, event->time_ns / NS_PER_S,
                event->time_ns % NS_PER_S, event->type->name);
  put_details(writer, event);
  buffer_text(out);
  if (!out->failed)
    text_make_printable((char *)out->data + start);
  buffer_append_byte(out, '\n');
  for (size_t i = 0; event->stack && i < event->stack->count; i++)
    buffer_printf(out, " => %s\n", event->stack->names[i]);
}

static void text_gap(struct trace_writer *writer, const struct trace_gap *gap) {
  if (gap->count)
    buffer_printf(&writer->file.pending, "CPU:%u [LOST %" PRIu64 " EVENTS]\n", gap->cpu,
                  gap->count);
  else
    buffer_printf(&writer->file.pending, "CPU:%u [LOST EVENTS]\n", gap->cpu);
}

static void text_release(void *context) {
  struct text_state *state = context;
  if (state->details.buffer)
    trace_seq_destroy(&state->details);
  buffer_free(&state->event);
}

const struct trace_format text_format = {
    "text",
    ".txt",
    sizeof(struct text_state),
    .event = text_event,
    .gap = text_gap,
    .release = text_release,
};

static void json_line_event(struct trace_writer *writer, const struct trace_event *event) {
  struct buffer *out = &writer->file.pending;
  json_put(out, "{\"event\":");
  json_put(out, event->type->json_name);
  json_put(out, ",\"time_ns\":");
  json_put_number(out, event->time_ns);
  json_put(out, ",\"cpu\":");
  json_put_number(out, event->cpu);
  json_put(out, ",\"pid\":");
  json_put_number(out, event->thread->tid);
  json_put(out, ",\"comm\":");
  json_put_text(out, event->thread->comm, strlen(event->thread->comm));
  json_put(out, ",\"fields\":");
  json_put_fields(out, event->type, event->data, event->size);
  if (event->stack) {
    json_put(out, ",\"stack\":");
    json_put_stack(out, event->stack);
  }
  json_put(out, "}\n");
}

const struct trace_format json_lines_format = {"jsonl", ".jsonl", .event = json_line_event};
