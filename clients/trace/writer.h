// The formats that a trace can be written in.
#pragma once

#include "formats/stream_file.h"
#include "trace/decoder.h"

struct trace_writer {
  const struct trace_format *format;
  struct decoder *decoder;
  struct stream_file file;
  void *state; // the format's own, zeroed at first
};

// Each appends to the writer's file, where a failure is kept too. Any may be NULL.
struct trace_format {
  const char *name, *extension;
  size_t state_size;
  void (*page)(struct trace_writer *writer, uint32_t cpu, struct cursor bytes);
  void (*event)(struct trace_writer *writer, const struct trace_event *event);
  void (*gap)(struct trace_writer *writer, const struct trace_gap *gap);
  void (*finish)(struct trace_writer *writer);
  void (*release)(void *state);
};

extern const struct trace_format text_format, json_lines_format, timeline_format, dat_format;

static inline bool trace_format_needs_events(const struct trace_format *format) {
  return format->event;
}

// The writer needs trace_writer_close either way.
int trace_writer_open(struct trace_writer *writer, const struct trace_format *format,
                      struct decoder *decoder, const char *path, struct error *error);
// Accepts a zeroed writer.
void trace_writer_close(struct trace_writer *writer);

void trace_writer_page(struct trace_writer *writer, uint32_t cpu, struct cursor bytes);
void trace_writer_event(struct trace_writer *writer, const struct trace_event *event);
void trace_writer_gap(struct trace_writer *writer, const struct trace_gap *gap);
// After decoder_finish.
int trace_writer_commit(struct trace_writer *writer, struct error *error);
