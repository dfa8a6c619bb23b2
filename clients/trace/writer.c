#include "trace/writer.h"

#include <errno.h>

int trace_writer_open(struct trace_writer *writer, const struct trace_format *format,
                      struct decoder *decoder, const char *path, struct error *error) {
  *writer = (struct trace_writer){format, decoder, .state = calloc(1, format->state_size + 1)};
  return writer->state ? stream_file_open(&writer->file, path, error)
                       : ERROR(error, -ENOMEM, "out of memory");
}

void trace_writer_close(struct trace_writer *writer) {
  if (writer->state && writer->format->release)
    writer->format->release(writer->state);
  free(writer->state);
  stream_file_close(&writer->file);
}

void trace_writer_page(struct trace_writer *writer, uint32_t cpu, struct cursor bytes) {
  if (writer->format->page && !writer->file.failure)
    writer->format->page(writer, cpu, bytes);
}

void trace_writer_event(struct trace_writer *writer, const struct trace_event *event) {
  if (writer->format->event && stream_file_drain(&writer->file) == 0)
    writer->format->event(writer, event);
}

void trace_writer_gap(struct trace_writer *writer, const struct trace_gap *gap) {
  if (writer->format->gap && stream_file_drain(&writer->file) == 0)
    writer->format->gap(writer, gap);
}

int trace_writer_commit(struct trace_writer *writer, struct error *error) {
  if (writer->format->finish && !writer->file.failure)
    writer->format->finish(writer);
  return stream_file_commit(&writer->file, error);
}
