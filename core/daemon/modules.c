#include "daemon/modules.h"

#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "elf/elf_file.h"
#include "helper/helper.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define MODULE_SYMBOL "sonde_backend"

static const char helper_name[] = "sonde-module";

struct module_request {
  uintptr_t distance; // of the function from the module's descriptor
  size_t size;
  _Alignas(8) uint8_t bytes[SONDE_HELPER_REQUEST_BYTES];
};

// One more than can be registered is loaded before the agent gives up.
static struct {
  const struct sonde_backend *backend;
  int fd;
} modules[LIMIT_SERVICES + 1];
static size_t module_count;

static void module_helper_allow(const struct sonde_backend *backend, int fd) {
  if (module_count < ARRAY_SIZE(modules)) {
    modules[module_count].backend = backend;
    modules[module_count++].fd = fd;
  }
}

static int module_helper_start(const struct sonde_backend *backend, sonde_helper_function *run,
                               const void *request, size_t size) {
  struct module_request wrapped = {(uintptr_t)run - (uintptr_t)backend, size};
  if (size > sizeof wrapped.bytes)
    return -E2BIG;
  if (size)
    memcpy(wrapped.bytes, request, size);
  for (size_t i = 0; i < module_count; i++)
    if (modules[i].backend == backend)
      return helper_spawn(
          &(struct helper_launch){helper_name, &wrapped, sizeof wrapped, modules[i].fd}, NULL);
  return -ENOENT;
}

static int run_function(const void *message, int fd) {
  const struct module_request *request = message;
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  void *module = dlopen(link, RTLD_NOW | RTLD_LOCAL);
  void *backend = module ? dlsym(module, MODULE_SYMBOL) : NULL;
  if (!backend)
    return -ENOEXEC;
  helper_outlive_agent();
  sonde_helper_function *run = (sonde_helper_function *)((uintptr_t)backend + request->distance);
  return run(HELPER_SOCKET_FD, request->bytes, request->size);
}

HELPER_DEFINE(helper_name, run_function, struct module_request)

// The loader would map a cut file all the same, and the agent would die of SIGBUS.
static int check_is_whole(int fd, uint64_t size, struct error *error) {
  AUTO_ELF_FILE struct elf_file *file = NULL;
  int result = elf_file_open(fd, &file);
  if (result == -ENOEXEC)
    return ERROR(error, result, "it is not a module, nor any shared object");
  if (result == -ENOTSUP || (result == 0 && !file->segment_count))
    return ERROR(error, -ENOEXEC,
                 "it is not a shared object for this CPU (" SONDE_ARCHITECTURE ")");
  if (result == -EBADMSG || (result == 0 && !elf_file_is_whole(file, size)))
    return ERROR(error, -ENOEXEC, "the file is cut short; copy or build it again");
  return result < 0 ? ERROR(error, result, "%s", strerror(-result)) : 0;
}

// Whoever can write a module can run code with all the agent's powers.
static int check_file(int fd, struct error *error) {
  struct stat status;
  if (fstat(fd, &status) < 0)
    return ERROR(error, -errno, "%m");
  if (!S_ISREG(status.st_mode))
    return ERROR(error, -ENOEXEC, "it is not a module, nor even a regular file");
  if (status.st_uid != 0 && status.st_uid != geteuid())
    return ERROR(error, -EPERM,
                 "user %u owns it, and so could run code as the agent; give it to root with chown",
                 status.st_uid);
  if (status.st_mode & (S_IWGRP | S_IWOTH))
    return ERROR(error, -EPERM,
                 "others can write it, and so could run code as the agent; run chmod go-w on it");
  return check_is_whole(fd, (uint64_t)status.st_size, error);
}

// With another width of pb_size_t, these counts are read from the wrong bytes.
static bool type_is_readable(const pb_msgdesc_t *type) {
  return !type || type->largest_tag >= type->field_count;
}

// The registry checks the rest, the ABI version included.
static int check_methods(const struct sonde_backend *backend, struct error *error) {
  if (backend->abi_version != SONDE_BACKEND_ABI_VERSION || backend->size < sizeof *backend)
    return 0;
  if (backend->method_count && !backend->methods)
    return ERROR(error, -EINVAL, "its table of methods is missing");
  for (uint32_t i = 0; i < backend->method_count; i++) {
    const struct sonde_method *method = &backend->methods[i];
    if (!type_is_readable(method->request_type) || !type_is_readable(method->reply_type) ||
        !type_is_readable(method->end_type))
      return ERROR(error, -EINVAL,
                   "its messages have another nanopb ABI; rebuild it without PB_FIELD_32BIT");
  }
  return 0;
}

static int register_module(struct registry *registry, const struct sonde_host *host, void *module,
                           int fd, struct error *error) {
  // Built-in backends have helpers of their own, and the static agent no loader.
  static struct sonde_host module_host;
  module_host = *host;
  module_host.helper_start = module_helper_start;
  const struct sonde_backend *backend = dlsym(module, MODULE_SYMBOL);
  if (!backend)
    return ERROR(error, -ENOEXEC, "it is not a module, as it does not export " MODULE_SYMBOL);
  module_helper_allow(backend, fd);
  int result = check_methods(backend, error);
  if (result == 0 && (result = registry_add(registry, backend, &module_host, error)) == 0)
    log_debug("loaded the backend '%s'", backend->name);
  return result;
}

static int load(struct registry *registry, const struct sonde_host *host, const char *path,
                struct error *error) {
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
  if (fd < 0)
    return ERROR(error, -errno, "%m");
  int result = check_file(fd, error);
  if (result < 0)
    return result;
  // By descriptor, so that what is loaded is what was checked. A debugger has its own /proc/self.
  char pid[16] = "", link[64];
  if (readlink("/proc/self", pid, sizeof pid - 1) < 0)
    return ERROR(error, -errno, "loading needs /proc: %m");
  int length = snprintf(link, sizeof link, "/proc/%s/fd/%d", pid, fd);
  void *module = dlopen(link, RTLD_NOW | RTLD_LOCAL);
  if (!module) {
    const char *reason = dlerror();
    return ERROR(error, -ENOEXEC, "%s",
                 text_starts_with(reason, link) ? reason + length + 2 : reason);
  }
  // The loader knows a module by that name, so the number must never stand for another file.
  return register_module(registry, host, module, fd_take(&fd), error);
}

int modules_load(struct registry *registry, const struct sonde_host *host, const char *path,
                 struct error *error) {
  int result = load(registry, host, path, error);
  return result < 0 ? ERROR(error, result, "cannot load the module %s: %s", path, error->message)
                    : 0;
}
