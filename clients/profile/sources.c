#include "profile/sources.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "lib/room.h"
#include "profile/profile.h"
#include "proto/symbols.pb.h"
#include "symbols/demangle.h"
#include "symbols/kernel_cache.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

typedef int sink(void *context, const uint8_t *data, size_t size);

struct download {
  sink *take;
  void *context;
  uint64_t left;
  struct client_call call;
};

static int download_received(void *context, const uint8_t *data, size_t size) {
  struct download *download = context;
  if (size > download->left)
    return -EPROTO;
  download->left -= size;
  return download->take(download->context, data, size);
}

static void download_start(struct download *download, const struct source *source,
                           sonde_ReadModuleRequest request, sink *take, void *context) {
  request.module = source->module.id;
  *download = (struct download){take,
                                context,
                                request.size,
                                {.service = "symbols",
                                 .method = sonde_SymbolsMethod_SYMBOLS_READ_MODULE,
                                 .request_type = sonde_ReadModuleRequest_fields,
                                 .request = &request,
                                 .received = download_received,
                                 .context = download}};
  client_start(source->client, &download->call);
  download->call.request = NULL;
}

static int download(const struct source *source, sonde_ReadModuleRequest request, sink *take,
                    void *context) {
  struct download state;
  download_start(&state, source, request, take, context);
  return client_wait(source->client, &state.call);
}

static int read_remote(const struct source *source, bool debug_file, uint64_t offset, void *out,
                       size_t size) {
  struct room room = {out, size};
  sonde_ReadModuleRequest request = {.debug_file = debug_file, .offset = offset, .size = size};
  int result = download(source, request, room_fill, &room);
  return result == 0 && room.left ? -ENODATA : result;
}

static int read_file(void *context, uint64_t offset, void *out, size_t size) {
  return read_remote(context, false, offset, out, size);
}

static int read_debug_file(void *context, uint64_t offset, void *out, size_t size) {
  return read_remote(context, true, offset, out, size);
}

static bool is_on_this_machine(const struct recorded_module *module) {
  return module->boot_id[0] && strcmp(module->boot_id, boot_id()) == 0;
}

// The path is the agent's word, so it is opened for reading only once it is known to be the file.
// Whatever could mean waiting for a network or for FUSE is left to the agent, which has a deadline.
static int open_same_file(const struct recorded_module *module) {
  AUTO_CLOSE int path_fd =
      is_on_this_machine(module) && module->device ? file_open_cached(module->path) : -1;
  struct stat status;
  if (path_fd < 0 || fstat(path_fd, &status) < 0 || !S_ISREG(status.st_mode) ||
      status.st_dev != module->device || status.st_ino != module->inode ||
      (uint64_t)status.st_size != module->size ||
      timespec_ns(status.st_mtim) != module->modified_ns)
    return -1;
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", path_fd);
  return open(path, O_RDONLY | O_CLOEXEC);
}

static int take_perf_map(void *context, const uint8_t *data, size_t size) {
  struct source *source = context;
  source->perf_map_size += size;
  source->perf_map_offset += size;
  return perf_map_feed(source->perf_map, data, size);
}

static int take_kernel_symbols(void *context, const uint8_t *data, size_t size) {
  return kernel_symbols_feed(context, data, size);
}

// Fails if this user is shown zeros for addresses.
static int read_own_kernel(struct kernel_symbols *symbols) {
  AUTO_CLOSE int fd = open("/proc/kallsyms", O_RDONLY | O_CLOEXEC);
  uint8_t bytes[4 * KIB];
  for (unsigned reads = 0;; reads++) {
    ssize_t got = TEMP_FAILURE_RETRY(read(fd, bytes, sizeof bytes));
    if (got <= 0)
      return got < 0 ? -errno : 0;
    if (kernel_symbols_feed(symbols, bytes, (size_t)got) < 0 ||
        (reads && !symbols->symbol_bytes.size))
      return -EACCES;
  }
}

static void kernel_refresh(struct source *source, const struct recorded_module *module) {
  if (source->kernel_is_whole || (module->lowest_address >= source->kernel.image_start &&
                                  module->highest_address < source->kernel.image_end))
    return;
  source->kernel_is_whole = true;
  if (is_on_this_machine(module) && (source->kernel.lookup = kernel_lookup_new()))
    return;
  struct kernel_symbols fresh = {0};
  int result = is_on_this_machine(module) ? read_own_kernel(&fresh) : -ENOENT;
  if (result < 0) {
    kernel_symbols_free(&fresh);
    result = download(source, (sonde_ReadModuleRequest){.size = LIMIT_KERNEL_SYMBOL_BYTES},
                      take_kernel_symbols, &fresh);
  }
  kernel_symbols_finish(&fresh);
  if (result < 0 || !fresh.count) {
    kernel_symbols_free(&fresh);
    return;
  }
  if (!source->kernel.mapping)
    kernel_cache_store(module->boot_id, &fresh);
  kernel_symbols_free(&source->kernel);
  source->kernel = fresh;
}

static void perf_map_start(struct download *download, struct source *source, bool from_start) {
  // Feeding it all again is right whether it grew or was rewritten, as the newest entry wins.
  if (from_start && source->perf_map_size) {
    perf_map_rewind(source->perf_map);
    source->perf_map_offset = 0;
  }
  sonde_ReadModuleRequest request = {.offset = source->perf_map_offset,
                                     .size = LIMIT_PERF_MAP_BYTES - source->perf_map_offset};
  download_start(download, source, request, take_perf_map, source);
}

void source_refresh(struct source *source, const struct recorded_module *module) {
  struct download download;
  if (module->kind == sonde_ModuleKind_MODULE_KERNEL)
    kernel_refresh(source, module);
  if (module->kind == sonde_ModuleKind_MODULE_JIT) {
    perf_map_start(&download, source, false);
    client_wait(source->client, &download.call);
  }
}

void sources_read_perf_maps(struct source *const *sources, size_t count, bool from_start) {
  struct download downloads[LIMIT_SESSION_CALLS / 2];
  for (size_t next = 0; next < count;) {
    struct client *client = NULL;
    size_t started = 0;
    for (; next < count && started < ARRAY_SIZE(downloads); next++) {
      struct source *source = sources[next];
      if (!source || !source->perf_map || !(from_start || source->has_new_frames))
        continue;
      client = source->client;
      source->has_new_frames = false;
      perf_map_start(&downloads[started++], source, from_start);
    }
    for (size_t i = 0; i < started; i++)
      client_wait(client, &downloads[i].call);
  }
}

struct source *source_open(struct client *client, const struct recorded_module *module,
                           const struct symbol_options *options) {
  struct source *source = malloc(sizeof *source);
  if (!source)
    return NULL;
  *source = (struct source){client, *module};
  bool is_ready = true;
  if (module->kind == sonde_ModuleKind_MODULE_FILE) {
    AUTO_CLOSE int local_fd = open_same_file(module);
    source->names =
        module_names_open(&(struct module_source){module->path,
                                                  module->build_id,
                                                  local_fd,
                                                  {module->size, read_file, source},
                                                  {module->debug_size, read_debug_file, source},
                                                  is_on_this_machine(module),
                                                  is_on_this_machine(module) && !module->device},
                          options);
    is_ready = source->names;
  } else if (module->kind == sonde_ModuleKind_MODULE_JIT) {
    source->perf_map = perf_map_new();
    is_ready = source->perf_map;
  } else if (module->kind == sonde_ModuleKind_MODULE_KERNEL) {
    kernel_cache_load(module->boot_id, &source->kernel);
  }
  if (!is_ready) {
    source_free(source);
    return NULL;
  }
  if (module->kind == sonde_ModuleKind_MODULE_KERNEL)
    kernel_refresh(source, module);
  source->has_new_frames = true;
  return source;
}

struct source *source_open_saved(const char *path, const char *build_id, int fd,
                                 const struct symbol_options *options) {
  struct source *source = calloc(1, sizeof *source);
  if (source &&
      (source->names = module_names_open(
           &(struct module_source){.path = path, .build_id = build_id, .local_fd = fd}, options))) {
    TEXT_COPY(source->text, path);
    return source;
  }
  free(source);
  return NULL;
}

void source_free(struct source *source) {
  if (!source)
    return;
  if (source->names)
    module_names_free(source->names);
  if (source->perf_map)
    perf_map_free(source->perf_map);
  kernel_symbols_free(&source->kernel);
  buffer_free(&source->jit_name);
  free(source);
}

size_t source_name(struct source *source, uint64_t address, uint64_t perf_map_size,
                   struct frame_name names[static SOURCE_NAMES_MAX]) {
  if (source && source->names)
    return module_names_lookup(source->names, address, names, SOURCE_NAMES_MAX);
  const char *name = !source            ? NULL
                     : source->perf_map ? perf_map_lookup_at(source->perf_map, address,
                                                             perf_map_size ?: UINT64_MAX)
                                        : kernel_symbols_lookup(&source->kernel, address);
  bool is_unnamed = !name;
  // Where JIT functions start is unknown, and a frame for each address would shred the graph.
  if (is_unnamed)
    name = !source ? "[unknown]" : source->perf_map ? PROFILE_JIT_NAME : source->text;
  if (is_unnamed && source)
    snprintf(source->text, sizeof source->text, "%s+0x%" PRIx64, basename(source->module.path),
             address);
  names[0] = (struct frame_name){name, name, "", .is_unnamed = is_unnamed};
  if (source && source->perf_map) {
    buffer_clear(&source->jit_name);
    names->is_demangled = demangle_jit_name(&source->jit_name, name);
    names->name = names->is_demangled ? buffer_text(&source->jit_name) : name;
  }
  return 1;
}

const char *source_problem(const struct source *source) {
  if (source->module.problem[0])
    return source->module.problem;
  if (source->module.kind == sonde_ModuleKind_MODULE_KERNEL && !source->kernel.count &&
      !source->kernel.lookup)
    return "its symbols are hidden or out of reach";
  return source->names ? module_names_problem(source->names) : NULL;
}
