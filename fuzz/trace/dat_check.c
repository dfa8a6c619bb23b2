#include "fuzz/trace/dat_check.h"

#include "base/file.h"
#include "fuzz/input.h"
#include <assert.h>

// The linker puts this in place of the real one, so that no page goes to a disk.
int open_in_memory(struct stream_file *file, const char *near,
                   struct error *error) __asm__("__wrap_stream_file_open_scratch");

int open_in_memory(struct stream_file *file, const char *near, struct error *error UNUSED) {
  file->path = near;
  file->fd = input_file("", 0);
  return 0;
}

// Its state is a buffer with a CPU, a size and the bytes for each page.
static void witness_page(struct trace_writer *writer, uint32_t cpu, struct cursor bytes) {
  buffer_append_varint(writer->state, cpu);
  buffer_append_varint(writer->state, cursor_left(&bytes));
  buffer_append(writer->state, bytes.at, cursor_left(&bytes));
}

static void witness_release(void *pages) {
  buffer_free(pages);
}

const struct trace_format witness_format = {
    .state_size = sizeof(struct buffer), .page = witness_page, .release = witness_release};

static void expect_string(struct cursor *file, const char *expected) {
  const char *found = cursor_string(file);
  assert(!file->failed && strcmp(found, expected) == 0);
}

static void skip_sized(struct cursor *file, size_t length_size) {
  cursor_take(file, cursor_uint(file, length_size));
}

// Leaves `file` at the table of CPUs, and returns their number.
static uint32_t read_header(struct cursor *file, size_t page_bytes) {
  expect_string(file, "\x17\x08\x44tracing6");
  cursor_take(file, 2); // the byte order, and the size of a long
  uint32_t stated_page_bytes = cursor_u32(file);
  assert(stated_page_bytes == page_bytes);
  expect_string(file, "header_page");
  skip_sized(file, 8);
  expect_string(file, "header_event");
  skip_sized(file, 8);
  for (uint32_t events = cursor_u32(file); events--;)
    skip_sized(file, 8);
  for (uint32_t systems = cursor_u32(file); systems--;) {
    cursor_string(file);
    for (uint32_t events = cursor_u32(file); events--;)
      skip_sized(file, 8);
  }
  skip_sized(file, 4); // kallsyms
  skip_sized(file, 4); // strings
  skip_sized(file, 8); // threads' names
  uint32_t cpu_count = cursor_u32(file);
  expect_string(file, "flyrecord");
  return cpu_count;
}

void dat_check(struct trace_writer *dat, const struct trace_writer *witness) {
  if (dat->file.failure) // each CPU takes a descriptor
    return;
  dat_format.finish(dat);
  int result = stream_file_flush(&dat->file);
  size_t size = (size_t)dat->file.written, page_bytes = dat->decoder->page_bytes;
  AUTO_FREE uint8_t *bytes = malloc(size);
  if (result < 0 || !bytes || file_read_at(dat->file.fd, bytes, size, 0) < 0)
    abort();

  struct cursor table = cursor_make(bytes, size);
  uint32_t cpu_count = read_header(&table, page_bytes);
  AUTO_FREE struct cursor *cpus = calloc(cpu_count, sizeof *cpus);
  assert(cpus);
  for (uint32_t cpu = 0; cpu < cpu_count; cpu++) {
    struct cursor file = cursor_make(bytes, size);
    uint64_t offset = cursor_u64(&table);
    cursor_take(&file, offset);
    cpus[cpu] = cursor_slice(&file, cursor_u64(&table));
    assert(!table.failed && !file.failed && offset % page_bytes == 0);
  }
  const struct buffer *witnessed = witness->state;
  for (struct cursor pages = cursor_make(witnessed->data, witnessed->size); cursor_left(&pages);) {
    uint64_t cpu = cursor_varint(&pages);
    struct cursor page = cursor_slice(&pages, cursor_varint(&pages));
    assert(cpu < cpu_count);
    const uint8_t *stored = cursor_take(&cpus[cpu], page_bytes);
    assert(stored && memcmp(stored, page.at, cursor_left(&page)) == 0);
  }
  for (uint32_t cpu = 0; cpu < cpu_count; cpu++)
    assert(!cursor_left(&cpus[cpu]));
}
