#include "workshop.h"
#include "base/file.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static char folder[] = "/tmp/sonde-symbols-XXXXXX";
static struct buffer output, stack;
static struct module_names *opened[4096];
static size_t opened_count;

void workshop_enter(void) {
  cr_assert(mkdtemp(folder) && chdir(folder) == 0);
  setenv("F", FIXTURES, 1);
  unsetenv("DEBUGINFOD_URLS");
}

void workshop_leave(void) {
  while (opened_count)
    module_names_free(opened[--opened_count]);
  shell("rm -r %s", folder);
  buffer_free(&output);
  buffer_free(&stack);
}

const char *shell(const char *format, ...) {
  AUTO_FREE char *command = NULL;
  va_list arguments;
  va_start(arguments, format);
  int length = vasprintf(&command, format, arguments);
  va_end(arguments);
  FILE *pipe = length > 0 ? popen(command, "r") : NULL;
  cr_assert(pipe);
  buffer_clear(&output);
  cr_assert_eq(file_read_all(fileno(pipe), &output, 64 << 20), 0);
  cr_assert_eq(pclose(pipe), 0, "failed: %s", command);
  return buffer_text(&output);
}

struct extent extent_of(const char *file, const char *symbol) {
  char *rest;
  const char *line =
      shell("nm -CS %s | grep -m1 -E ' [TtWi] %s([.@(].*)?$' | sed 's/ [TtWi] .*//' | grep .", file,
            symbol);
  uint64_t start = strtoull(line, &rest, 16);
  return (struct extent){start, strtoull(rest, NULL, 16)};
}

uint64_t address_of(const char *file, const char *symbol) {
  return extent_of(file, symbol).start;
}

const char *build_id_of(const char *file) {
  static char id[129];
  TEXT_COPY(id, shell("readelf -n %s | awk '/Build ID/ { printf \"%%s\", $3 }'", file));
  cr_assert(id[0]);
  return id;
}

static int read_served(void *context, uint64_t offset, void *out, size_t size) {
  struct served_file *served = context;
  served->reads++;
  served->bytes += size;
  return served->is_cut_off ? -ECONNRESET : file_read_at(served->fd, out, size, offset);
}

struct remote_file serve(struct served_file *served, const char *file) {
  *served = (struct served_file){open(file, O_RDONLY | O_CLOEXEC)};
  cr_assert_geq(served->fd, 0);
  return (struct remote_file){(uint64_t)lseek(served->fd, 0, SEEK_END), read_served, served};
}

struct module_names *open_source(const struct module_source *source, bool source_lines) {
  struct symbol_options options = {source_lines, (const char *[]){"debug", NULL}};
  struct module_names *names = module_names_open(source, &options);
  cr_assert(names && opened_count < ARRAY_SIZE(opened));
  return opened[opened_count++] = names;
}

struct module_names *open_local(const char *file, bool source_lines) {
  AUTO_FREE char *path = realpath(file, NULL);
  AUTO_CLOSE int fd = open(file, O_RDONLY | O_CLOEXEC);
  cr_assert_geq(fd, 0);
  return open_source(&(struct module_source){path, "", fd}, source_lines);
}

const char *name_at(struct module_names *names, uint64_t address) {
  struct frame_name frames[64];
  return frames[module_names_lookup(names, address, frames, ARRAY_SIZE(frames)) - 1].name;
}

const char *stack_at(struct module_names *names, uint64_t address) {
  struct frame_name frames[64];
  buffer_clear(&stack);
  for (size_t i = module_names_lookup(names, address, frames, ARRAY_SIZE(frames)); i-- > 0;)
    buffer_printf(&stack, "%s%s", frames[i].name, i ? ";" : "");
  return buffer_text(&stack);
}

bool has_stack(struct module_names *names, struct extent function, const char *wanted) {
  for (uint64_t i = 0; i < function.size; i++)
    if (text_starts_with(stack_at(names, function.start + i), wanted))
      return true;
  return false;
}

void expect_unnamed(struct module_names *names, uint64_t address, const char *module,
                    uint64_t start) {
  char wanted[128];
  snprintf(wanted, sizeof wanted, "%s+0x%" PRIx64, module, start);
  struct frame_name frame;
  module_names_lookup(names, address, &frame, 1);
  cr_expect_str_eq(frame.name, wanted, "%s, not %s", frame.name, wanted);
  cr_expect(frame.is_unnamed);
}

void expect_name_on_line(struct module_names *names, uint64_t address, const char *wanted,
                         const char *file, int line) {
  const char *name = name_at(names, address);
  cr_expect_str_eq(name, wanted, "%s:%d: %s, not %s", file, line, name, wanted);
}
