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

struct module_read {
  struct module *module;
  sonde_ReadModuleRequest rest;
  // Each reader has its own: a seek in /proc/kallsyms would format every line up to that point.
  int kernel_fd;
};

static int module_read_produce(void *context, struct buffer *out, struct error *error) {
  struct module_read *read = context;
  int fd = read->kernel_fd >= 0 ? read->kernel_fd
                                : module_readable_fd(read->module, read->rest.debug_file);
  if (fd < 0)
    return ERROR(error, fd, "%s %s", read->module->path,
                 fd == -ESTALE ? "has changed since it was mapped" : "has no such file");
  size_t size = (size_t)MIN(read->rest.size, LIMIT_FRAME_BODY_BYTES);
  uint8_t *room = buffer_reserve(out, size);
  if (!room || read->rest.offset > (uint64_t)INT64_MAX - size)
    return PUMP_DONE;
  ssize_t got = pread(fd, room, size, (off_t)read->rest.offset);
  if (got < 0)
    return ERROR(error, -errno, "cannot read %s: %m", read->module->path);
  out->size += (size_t)got;
  read->rest.offset += (uint64_t)got;
  read->rest.size -= (uint64_t)got;
  return got && read->rest.size ? PUMP_MORE : PUMP_DONE;
}

static void module_read_free(void *context) {
  struct module_read *read = context;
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
