// trace-cmd's file format, version 6: the kernel's descriptions, then each CPU's pages as they
// were.
#include "base/text.h"
#include "proto/request_limits.h"
#include "trace/writer.h"
#include <errno.h>

enum {
  NAMES_ROOM_BYTES = 32 * KIB // for threads that start during the trace
};

// Each CPU's pages must be together, so they wait in a file of their own. Those files start with
// room for the header: the largest then becomes the output, and only the others are copied.
struct dat {
  struct stream_file *cpus[LIMIT_CPUS];
  uint32_t cpu_count;
  uint64_t room_bytes;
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

// With the table of CPUs that follows it, in whole pages.
static uint64_t header_room(const struct decoder *decoder, uint32_t cpu_count, size_t extra_bytes) {
  AUTO_BUFFER struct buffer header = {0};
  put_header(&header, decoder, cpu_count);
  size_t page_bytes = MAX(decoder->page_bytes, 1U);
  size_t size = header.size + (size_t)cpu_count * 2 * sizeof(uint64_t) + extra_bytes;
  return (size + page_bytes - 1) / page_bytes * page_bytes;
}

static int cpu_open(struct trace_writer *writer, uint32_t cpu) {
  struct dat *dat = writer->state;
  if (!dat->room_bytes)
    dat->room_bytes = header_room(writer->decoder, cpu, NAMES_ROOM_BYTES);
  dat->cpu_count = MAX(dat->cpu_count, cpu + 1);
  struct stream_file *file = dat->cpus[cpu] = calloc(1, sizeof *file);
  struct error error;
  int result =
      file ? stream_file_open_scratch(file, writer->file.is_live ? "-" : writer->file.path, &error)
           : -ENOMEM;
  if (result < 0 || !file)
    return result;
  file->written = dat->room_bytes;
  return lseek(file->fd, (off_t)dat->room_bytes, SEEK_SET) < 0 ? -errno : 0;
}

static void dat_page(struct trace_writer *writer, uint32_t cpu, struct cursor bytes) {
  struct dat *dat = writer->state;
  if (!dat->cpus[cpu] && (writer->file.failure = cpu_open(writer, cpu)))
    return;
  struct buffer *out = &dat->cpus[cpu]->pending;
  buffer_append(out, bytes.at, cursor_left(&bytes));
  put_zeros(out, writer->decoder->page_bytes - cursor_left(&bytes));
  writer->file.failure = stream_file_drain(dat->cpus[cpu]);
}

static uint64_t cpu_bytes(const struct dat *dat, uint32_t cpu) {
  return cpu < LIMIT_CPUS && dat->cpus[cpu] ? dat->cpus[cpu]->written - dat->room_bytes : 0;
}

// Writes the header at the start of `scratch`, which takes the place of the output's own file.
static void take_over(struct stream_file *file, struct stream_file *scratch) {
  fd_close(&file->fd);
  file->fd = fd_take(&scratch->fd);
  if (lseek(file->fd, 0, SEEK_SET) < 0 ||
      (stream_file_flush(file) == 0 && lseek(file->fd, 0, SEEK_END) < 0))
    file->failure = -errno;
  file->written = scratch->written;
}

static void dat_finish(struct trace_writer *writer) {
  struct dat *dat = writer->state;
  struct stream_file *file = &writer->file;
  uint32_t cpu_count = MAX(dat->cpu_count, 1U), kept = 0;
  for (uint32_t cpu = 0; cpu < cpu_count; cpu++) {
    if (dat->cpus[cpu] && (file->failure = stream_file_flush(dat->cpus[cpu])))
      return;
    kept = cpu_bytes(dat, cpu) > cpu_bytes(dat, kept) ? cpu : kept;
  }
  uint64_t start = header_room(writer->decoder, cpu_count, 0);
  if (file->is_live || start > dat->room_bytes)
    kept = LIMIT_CPUS;
  else
    start = dat->room_bytes;

  struct buffer *out = &file->pending;
  put_header(out, writer->decoder, cpu_count);
  uint64_t offset = start + cpu_bytes(dat, kept);
  for (uint32_t cpu = 0; cpu < cpu_count; cpu++) {
    put_uint(out, cpu == kept ? start : offset, 8);
    put_uint(out, cpu_bytes(dat, cpu), 8);
    offset += cpu == kept ? 0 : cpu_bytes(dat, cpu);
  }
  put_zeros(out, (size_t)(start - MIN(out->size, start)));
  if (cpu_bytes(dat, kept))
    take_over(file, dat->cpus[kept]);
  for (uint32_t cpu = 0; cpu < cpu_count; cpu++)
    if (dat->cpus[cpu] && cpu != kept) {
      stream_file_append_scratch(file, dat->cpus[cpu], dat->room_bytes);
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
