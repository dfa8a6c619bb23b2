// trace-cmd's file format, version 6: the kernel's descriptions, then each CPU's pages as they
// were.
#include "base/bounds.h"
#include "base/text.h"
#include "trace/writer.h"
#include <errno.h>

struct dat {
  struct stream_file *cpus[LIMIT_CPUS]; // each one's pages, until all are known
  uint32_t cpu_count;
};

static void put_zeros(struct buffer *out, size_t size) {
  uint8_t *room = size ? buffer_reserve(out, size) : NULL;
  if (room) {
    memset(room, 0, size);
    out->size += size;
  }
}

static void put_uint(struct buffer *out, uint64_t value, size_t size) {
  buffer_append(out, &value, size);
}

static void put_string(struct buffer *out, const char *text) {
  buffer_append(out, text, strlen(text) + 1);
}

static void put_sized(struct buffer *out, const struct buffer *bytes, size_t length_size) {
  put_uint(out, bytes->size, length_size);
  buffer_append(out, bytes->data, bytes->size);
  out->failed |= bytes->failed;
}

static void dat_page(struct trace_writer *writer, uint32_t cpu, struct cursor bytes) {
  struct dat *dat = writer->state;
  if (!dat->cpus[cpu]) {
    struct error error;
    dat->cpus[cpu] = calloc(1, sizeof(struct stream_file));
    dat->cpu_count = MAX(dat->cpu_count, cpu + 1);
    const char *near = writer->file.is_live ? "-" : writer->file.path;
    writer->file.failure =
        dat->cpus[cpu] ? stream_file_open_scratch(dat->cpus[cpu], near, &error) : -ENOMEM;
    if (writer->file.failure)
      return;
  }
  struct buffer *out = &dat->cpus[cpu]->pending;
  buffer_append(out, bytes.at, cursor_left(&bytes));
  put_zeros(out, writer->decoder->page_bytes - cursor_left(&bytes));
  writer->file.failure = stream_file_drain(dat->cpus[cpu]);
}

// A system may be listed any number of times, so each event is one.
static void put_formats(struct buffer *out, const struct decoder *decoder) {
  put_uint(out, 0, 4); // the formats of ftrace's own events
  put_uint(out, decoder->types.count, 4);
  TABLE_FOR_EACH (entry, &decoder->types) {
    const struct event_type *type = entry->value;
    put_string(out, type->parsed->system);
    put_uint(out, 1, 4);
    put_sized(out, &type->format, 8);
  }
}

static void put_names(struct buffer *out, const struct decoder *decoder) {
  AUTO_BUFFER struct buffer lines = {0};
  TABLE_FOR_EACH (entry, &decoder->threads) {
    struct trace_thread thread = *(const struct trace_thread *)entry->value;
    text_make_printable(thread.comm);
    if (thread.tid && text_trim(thread.comm)[0])
      buffer_printf(&lines, "%u %s\n", thread.tid, thread.comm);
  }
  put_sized(out, &lines, 8);
}

static void put_header(struct buffer *out, const struct decoder *decoder, uint32_t cpu_count) {
  put_string(out, "\x17\x08\x44tracing6");
  put_uint(out, 0, 1); // little-endian
  put_uint(out, decoder->long_bytes, 1);
  put_uint(out, decoder->page_bytes, 4);
  put_string(out, "header_page");
  put_sized(out, &decoder->header_page, 8);
  put_string(out, "header_event");
  put_sized(out, &decoder->header_event, 8);
  put_formats(out, decoder);
  put_uint(out, 0, 4); // kallsyms
  put_sized(out, &decoder->strings, 4);
  put_names(out, decoder);
  put_uint(out, cpu_count, 4);
  put_string(out, "flyrecord");
}

static void dat_finish(struct trace_writer *writer) {
  struct dat *dat = writer->state;
  struct stream_file *file = &writer->file;
  struct buffer *out = &file->pending;
  size_t page_bytes = MAX(writer->decoder->page_bytes, 1U);
  uint32_t cpu_count = MAX(dat->cpu_count, 1U);
  put_header(out, writer->decoder, cpu_count);
  size_t table_end = out->size + (size_t)cpu_count * 2 * sizeof(uint64_t);
  size_t padding = (page_bytes - table_end % page_bytes) % page_bytes;
  uint64_t offset = table_end + padding;
  for (uint32_t cpu = 0; cpu < cpu_count && !file->failure; cpu++) {
    file->failure = dat->cpus[cpu] ? stream_file_flush(dat->cpus[cpu]) : 0;
    uint64_t size = dat->cpus[cpu] ? dat->cpus[cpu]->written : 0;
    put_uint(out, offset, 8);
    put_uint(out, size, 8);
    offset += size;
  }
  put_zeros(out, padding);
  for (uint32_t cpu = 0; cpu < cpu_count && !file->failure; cpu++)
    if (dat->cpus[cpu]) {
      stream_file_append_scratch(file, dat->cpus[cpu]);
      stream_file_close(dat->cpus[cpu]);
    }
}

static void dat_release(void *context) {
  struct dat *dat = context;
  for (uint32_t cpu = 0; cpu < dat->cpu_count; cpu++) {
    if (dat->cpus[cpu])
      stream_file_close(dat->cpus[cpu]);
    free(dat->cpus[cpu]);
  }
}

const struct trace_format dat_format = {
    "dat",
    ".dat",
    sizeof(struct dat),
    .page = dat_page,
    .finish = dat_finish,
    .release = dat_release,
};
