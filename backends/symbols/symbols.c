#include "backends/symbols/symbols.h"

#include "modules/grants.h"
#include "process/line_reader.h"
#include "proto/frame.h"
#include "proto/symbols.pb.h"
#include "stream/pump.h"
#include <errno.h>
#include <fcntl.h>

static const struct sonde_host *host;

static int symbols_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

enum {
  FETCH_BYTES = 256 * KIB
};

struct module_read {
  struct module *module;
  sonde_ReadModuleRequest rest;
  // Each reader has its own: a seek in /proc/kallsyms would format every line up to that point.
  int kernel_fd;
  struct helper_call call;
  bool has_begun, has_answer;
  int result;
  struct buffer answer;
};

static void module_fetched(struct helper_call *call, int result, struct helper_data *answer) {
  struct module_read *read = CONTAINER_OF(call, struct module_read, call);
  struct module_file *file = module_served_file(read->module, read->rest.debug_file);
  read->has_answer = true;
  read->result = file ? result : -ESTALE;
  if (read->result < 0)
    return;
  module_file_read_finish(file, answer);
  buffer_free(&read->answer);
  read->answer = answer->bytes;
  answer->bytes = (struct buffer){0};
}

// Returns how many bytes it appended, or a negative errno: -EINPROGRESS until a helper has
// answered.
static ssize_t file_read_some(struct module_read *read, struct buffer *out) {
  if (!read->has_begun && !read->rest.offset && module_is_refreshing(read->module))
    return -EINPROGRESS;
  read->has_begun = true;
  struct module_file *file = module_served_file(read->module, read->rest.debug_file);
  if (!file)
    return -ENOENT;
  if (!read->has_answer && !helper_call_is_pending(&read->call)) {
    uint64_t left = file->identity.size - MIN(file->identity.size, read->rest.offset);
    size_t size = (size_t)MIN(MIN(read->rest.size, left), LIMIT_FRAME_BODY_BYTES);
    uint8_t *room = buffer_reserve(out, size);
    if (room && !file->is_growing && module_file_read_now(file, room, size, read->rest.offset) &&
        module_file_is_untouched(file)) {
      out->size += size;
      return (ssize_t)size;
    }
    int result = module_file_read_start(file, &read->call, MIN(read->rest.size, FETCH_BYTES),
                                        read->rest.offset, module_fetched);
    if (result < 0)
      return result;
  }
  if (!read->has_answer)
    return -EINPROGRESS;
  read->has_answer = false;
  if (read->result < 0)
    return read->result;
  buffer_append(out, read->answer.data, read->answer.size);
  // A short answer ends at the end of the file.
  if (read->answer.size < FETCH_BYTES)
    read->rest.size = read->answer.size;
  return (ssize_t)read->answer.size;
}

static ssize_t kernel_read_some(const struct module_read *read, struct buffer *out) {
  size_t size = (size_t)MIN(read->rest.size, LIMIT_FRAME_BODY_BYTES);
  uint8_t *room = buffer_reserve(out, size);
  ssize_t got = room ? pread(read->kernel_fd, room, size, (off_t)read->rest.offset) : 0;
  out->size += (size_t)MAX(got, 0);
  return got < 0 ? -errno : got;
}

static int module_read_produce(void *context, struct buffer *out, struct error *error) {
  struct module_read *read = context;
  if (read->rest.offset > (uint64_t)INT64_MAX / 2)
    return PUMP_DONE;
  ssize_t got = read->kernel_fd >= 0 ? kernel_read_some(read, out) : file_read_some(read, out);
  if (got == -EINPROGRESS)
    return PUMP_WAITING;
  if (got == -ESTALE || got == -ENOENT)
    return ERROR(error, (int)got, "%s %s", read->module->path,
                 got == -ESTALE ? "has changed since it was mapped" : "has no such file");
  if (got < 0)
    return ERROR(error, (int)got, "cannot read %s: %s", read->module->path,
                 got == -ETIMEDOUT ? "its file system does not answer" : strerror((int)-got));
  read->rest.offset += (uint64_t)got;
  read->rest.size -= (uint64_t)got;
  return got && read->rest.size ? PUMP_MORE : PUMP_DONE;
}

static void module_read_free(void *context) {
  struct module_read *read = context;
  helper_call_cancel(&read->call);
  buffer_free(&read->answer);
  module_unref(read->module);
  fd_close(&read->kernel_fd);
  free(read);
}

static void read_module(struct sonde_call *call, const void *message) {
  const sonde_ReadModuleRequest *request = message;
  struct module *module = grants_find(host->call_session(call), request->module);
  if (!module) {
    host->fail(call, -ENOENT, "this session was not told of a module %u", request->module);
    return;
  }
  // An earlier boot's symbols come from a file.
  bool is_kernel = module->kind == sonde_ModuleKind_MODULE_KERNEL && module->file.fd < 0;
  if (is_kernel && request->offset) {
    host->fail(call, -EINVAL, "the kernel's symbols can be read only from their start");
    return;
  }
  if (!request->offset)
    module_refresh_jit(module);
  AUTO_CLOSE int kernel_fd = is_kernel ? open("/proc/kallsyms", O_RDONLY | O_CLOEXEC) : -1;
  struct module_read *read = is_kernel && kernel_fd < 0 ? NULL : malloc(sizeof *read);
  if (!read) {
    host->fail(call, -errno, "cannot read %s: %m", module->path);
    return;
  }
  *read = (struct module_read){module_ref(module), *request, fd_take(&kernel_fd)};
  pump_start(host, call, module_read_produce, module_read_free, read);
}

static void symbols_probe(struct sonde_probe *probe) {
  struct line_reader lines;
  char *line;
  bool works = false;
  // Hidden addresses read as zero. Per-CPU symbols, which are small offsets, may come first.
  if (line_reader_open(&lines, "/proc/kallsyms") == 0)
    for (int i = 0; i < 100 && !works && line_reader_next(&lines, &line) > 0; i++)
      works = strtoull(line, NULL, 16) != 0;
  line_reader_close(&lines);
  host->report(probe, "names for kernel frames", works,
               works ? "" : "run the agent as root, with kernel.kptr_restrict below 2");
}

static void symbols_session_closed(struct sonde_session *session) {
  grants_session_closed(session);
}

static const struct sonde_method methods[] = {
    {.name = "ReadModule",
     .id = sonde_SymbolsMethod_SYMBOLS_READ_MODULE,
     .flags = SONDE_METHOD_STREAM | SONDE_METHOD_DURING_SHUTDOWN,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_ReadModuleRequest),
     .handle = read_module},
};

const struct sonde_backend symbols_backend = {
    SONDE_BACKEND_HEADER,
    .name = "symbols",
    .version = 1,
    SONDE_METHODS(methods),
    .init = symbols_init,
    .probe = symbols_probe,
    .session_closed = symbols_session_closed,
};
