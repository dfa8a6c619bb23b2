#include "backends/recorder/shelf.h"

#include "backends/recorder/store.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"
#include "proto/frame.h"
#include <errno.h>

// Limit: files that a recorder remembers. Past it: the least recently used is forgotten.
#define LIMIT_RECORDER_MODULES 4096U
// Limit: modules that a recorder holds open. Past it: the least recently used is closed.
#define LIMIT_RECORDER_OPEN_MODULES 512U
// Limit: one file's names, kept in memory. Past it: no copy is kept there.
#define LIMIT_RECORDER_COPY_BYTES (2 * MIB)

static void shelf_run(void *context);

int shelf_init(struct shelf *shelf, const struct sonde_host *host) {
  *shelf = (struct shelf){host, host->job_new(shelf_run, shelf)};
  list_init(&shelf->all);
  list_init(&shelf->pending);
  return shelf->job ? 0 : -ENOMEM;
}

static struct shelved *shelved_at(const struct shelf *shelf, struct list *link) {
  return link == &shelf->all ? NULL : CONTAINER_OF(link, struct shelved, link);
}

static void finish_keepsake(struct shelf *shelf) {
  store_forget(shelf);
  keepsake_plan_free(&shelf->plan);
  buffer_free(&shelf->copy);
  shelf->busy = NULL;
  shelf->host->job_at(shelf->job, 0);
}

static void let_go(struct shelf *shelf, struct shelved *shelved) {
  if (shelf->busy == shelved)
    finish_keepsake(shelf);
  list_remove(&shelved->pending_link);
  shelf->held_count -= shelved->module != NULL;
  shelf->idle_bytes += shelved->module ? shelved->keepsake.capacity : 0;
  module_unref(shelved->module);
  shelved->module = NULL;
}

static void unlink_shelved(struct shelf *shelf, struct shelved *shelved) {
  if (shelf->untidy == shelved)
    shelf->untidy = shelved_at(shelf, shelved->link.next);
  list_remove(&shelved->link);
}

static void forget(struct shelf *shelf, struct shelved *shelved) {
  let_go(shelf, shelved);
  unlink_shelved(shelf, shelved);
  table_remove(&shelf->by_key, shelved->key);
  shelf->idle_bytes -= shelved->keepsake.capacity;
  shelf->bytes -= sizeof *shelved + shelved->keepsake.capacity;
  buffer_free(&shelved->keepsake);
  free(shelved);
}

void shelf_free(struct shelf *shelf) {
  if (!shelf->host)
    return;
  while (!list_is_empty(&shelf->all))
    forget(shelf, shelved_at(shelf, shelf->all.next));
  table_free(&shelf->by_key);
  shelf->host->job_free(shelf->job);
}

static uint64_t hash_text(const char *text) {
  return hash_bytes(text, strlen(text));
}

uint64_t shelf_kernel_key(void) {
  return hash_text(boot_id()) | 1;
}

// Keys are stored, but never computed again from what is stored: were the hash to change, a module
// would only be kept twice.
static uint64_t key_of(const struct module *module, const sonde_Module *description) {
  if (module->kind == sonde_ModuleKind_MODULE_KERNEL)
    return shelf_kernel_key();
  bool is_jit = module->kind == sonde_ModuleKind_MODULE_JIT;
  uint64_t parts[] = {hash_text(module->path),
                      hash_bytes(description->build_id.bytes, description->build_id.size),
                      is_jit ? module->process_start_unix_ns : description->modified_ns,
                      is_jit ? module->id : description->size, is_jit ? 0 : description->inode};
  return hash_bytes(parts, sizeof parts) | 1;
}

// Takes the keepsake's memory, at its exact size.
static void set_keepsake(struct shelf *shelf, struct shelved *shelved, struct buffer *keepsake) {
  uint8_t *memory = keepsake->failed ? NULL : realloc(keepsake->memory, keepsake->size);
  if (memory) {
    shelf->bytes += keepsake->size - shelved->keepsake.capacity;
    buffer_free(&shelved->keepsake);
    shelved->keepsake = (struct buffer){memory, keepsake->size, memory, keepsake->size};
    *keepsake = (struct buffer){0};
  }
  buffer_free(keepsake);
}

struct shelved *shelf_find(const struct shelf *shelf, uint64_t key) {
  return table_get(&shelf->by_key, key);
}

static struct shelved *shelve(struct shelf *shelf, const sonde_Module *description) {
  if (shelf->by_key.count >= LIMIT_RECORDER_MODULES)
    forget(shelf, shelved_at(shelf, shelf->all.next));
  struct shelved *shelved = calloc(1, sizeof *shelved);
  if (!shelved || table_put(&shelf->by_key, description->key, shelved) < 0) {
    free(shelved);
    return NULL;
  }
  shelved->key = description->key;
  shelf->bytes += sizeof *shelved;
  struct buffer keepsake = {0};
  keepsake_begin(&keepsake, description);
  set_keepsake(shelf, shelved, &keepsake);
  return shelved;
}

static void make_due(struct shelf *shelf, struct shelved *shelved) {
  if (list_is_linked(&shelved->pending_link) || shelf->busy == shelved)
    return;
  list_append(&shelf->pending, &shelved->pending_link);
  shelf->host->job_at(shelf->job, 0);
}

int shelf_add(struct shelf *shelf, struct module *module, sonde_Module *description,
              uint64_t sequence) {
  if (module->kind == sonde_ModuleKind_MODULE_MISSING)
    return 0;
  description->key = key_of(module, description);
  struct shelved *shelved = shelf_find(shelf, description->key);
  if (shelved && !shelved->module)
    shelf->idle_bytes -= shelved->keepsake.capacity;
  if (!shelved && !(shelved = shelve(shelf, description)))
    return -ENOMEM;
  unlink_shelved(shelf, shelved);
  list_append(&shelf->all, &shelved->link);
  shelved->used_sequence = sequence;
  if (!shelved->module) {
    shelved->module = module_ref(module);
    shelf->held_count++;
  }
  for (struct list *link = shelf->all.next; shelf->held_count > LIMIT_RECORDER_OPEN_MODULES;
       link = link->next)
    let_go(shelf, shelved_at(shelf, link));
  if (!shelved->kept_ns || (store_is_open() && !shelved->is_too_large &&
                            clock_now_ns() - shelved->kept_ns > STORE_USE_INTERVAL_MS * NS_PER_MS))
    make_due(shelf, shelved);
  return 0;
}

static void ask_store(struct shelf *shelf, bool is_debug_file, store_handler *handler) {
  struct shelved *shelved = shelf->busy;
  sonde_Module description;
  module_describe(shelved->module, &description);
  description.key = shelved->key;
  struct store_request request = {STORE_KEEP, is_debug_file};
  int fd = is_debug_file ? shelved->module->debug_file.fd : shelved->module->file.fd;
  if (description.kind == sonde_ModuleKind_MODULE_JIT) {
    if (shelved->is_kept && description.inode == shelved->kept_inode &&
        description.size >= shelved->kept_size)
      request.offset = shelved->kept_size;
    shelved->kept_inode = description.inode;
    shelved->kept_size = description.size;
  }
  AUTO_BUFFER struct buffer encoded = {0};
  if (!message_append(&encoded, sonde_Module_fields, &description) || encoded.failed ||
      store_ask(&request, encoded.data, encoded.size, fd, handler, shelf) < 0) {
    shelved->is_kept = false;
    finish_keepsake(shelf);
  }
}

static void debug_file_stored(void *context, struct store_answer *answer) {
  struct shelf *shelf = context;
  shelf->cpu_ns += answer->reply.cpu_ns;
  shelf->busy->is_kept = answer->reply.result == 0;
  // What is too large, or has been rewritten, will be no better at the next segment. And the
  // kernel's symbols cost too much to read for each refusal of a disk.
  int result = answer->reply.result;
  bool is_kernel = shelf->busy->module->kind == sonde_ModuleKind_MODULE_KERNEL;
  shelf->busy->is_too_large = is_kernel && result == -EFBIG;
  if (result < 0 && result != -EFBIG && result != -ESTALE && (!is_kernel || result == -EPIPE))
    shelf->busy->kept_ns = 0;
  finish_keepsake(shelf);
}

static void file_stored(void *context, struct store_answer *answer) {
  struct shelf *shelf = context;
  if (answer->reply.result < 0 || shelf->busy->module->debug_file.fd < 0) {
    debug_file_stored(shelf, answer);
    return;
  }
  shelf->cpu_ns += answer->reply.cpu_ns;
  ask_store(shelf, true, debug_file_stored);
}

// A package manager replaces a file by renaming, which leaves the one that is held as it was.
static bool might_be_overwritten(const char *path) {
  static const char *const systems[] = {"/usr/", "/lib/",  "/lib64/",
                                        "/bin/", "/sbin/", "/nix/store/"};
  for (size_t i = 0; i < ARRAY_SIZE(systems); i++)
    if (text_starts_with(path, systems[i]))
      return text_starts_with(path, "/usr/local/");
  return path[0] == '/';
}

static bool begin_copy(struct shelf *shelf, struct shelved *shelved) {
  const struct module *module = shelved->module;
  sonde_Module description;
  module_describe(module, &description);
  if (module->kind != sonde_ModuleKind_MODULE_FILE || !might_be_overwritten(module->path) ||
      keepsake_plan(&shelf->plan, module->file.fd, &description, false, 0) < 0 ||
      shelf->plan.bytes > MIN(LIMIT_RECORDER_COPY_BYTES, shelf->most_copied_bytes / 4) ||
      shelf->bytes + shelf->plan.bytes > shelf->most_copied_bytes)
    return false;
  buffer_append(&shelf->copy, shelved->keepsake.data, shelved->keepsake.size);
  return true;
}

static void begin_keepsake(struct shelf *shelf) {
  struct shelved *shelved = shelf->busy =
      CONTAINER_OF(shelf->pending.next, struct shelved, pending_link);
  list_remove(&shelved->pending_link);
  shelved->kept_ns = clock_now_ns();
  struct module *module = shelved->module;
  if (module->kind == sonde_ModuleKind_MODULE_JIT)
    module_refresh_jit(module);
  if (store_is_open() && (module->file.fd >= 0 || module->kind == sonde_ModuleKind_MODULE_KERNEL))
    ask_store(shelf, false, file_stored);
  else if (!begin_copy(shelf, shelved))
    finish_keepsake(shelf);
}

static void copy_next(struct shelf *shelf) {
  uint64_t cpu_ns = clock_cpu_ns();
  int result = keepsake_next(&shelf->plan, &shelf->copy);
  shelf->cpu_ns += clock_cpu_ns() - cpu_ns;
  if (result > 0)
    return;
  struct shelved *shelved = shelf->busy;
  if (result == 0 && module_readable_fd(shelved->module, false) >= 0) {
    size_t size = shelf->copy.size;
    set_keepsake(shelf, shelved, &shelf->copy);
    shelved->is_kept = shelved->keepsake.size == size && shelved->module->debug_file.fd < 0;
  }
  finish_keepsake(shelf);
}

static bool perf_map_is_behind(struct shelved *shelved) {
  struct module *module = shelved->module;
  if (module->kind != sonde_ModuleKind_MODULE_JIT || !store_is_open())
    return false;
  module_refresh_jit(module);
  return module->file.inode != shelved->kept_inode || module->file.size != shelved->kept_size;
}

static void tidy_next(struct shelf *shelf) {
  struct shelved *shelved = shelf->untidy;
  shelf->untidy = shelved_at(shelf, shelved->link.next);
  struct module *module = shelved->module;
  if (module && store_is_open() && (!shelved->kept_ns || perf_map_is_behind(shelved)))
    make_due(shelf, shelved);
  if (list_is_linked(&shelved->pending_link) || shelf->busy == shelved)
    return;
  bool is_unused = module && module->references == 1 &&
                   (shelved->used_sequence + 1 < shelf->sequence || module_is_gone(module));
  bool has_nothing_to_keep =
      module && module->kind == sonde_ModuleKind_MODULE_JIT && module->file.fd < 0;
  if (shelved->used_sequence < shelf->oldest_sequence ||
      (is_unused && (has_nothing_to_keep || (shelved->is_kept && store_is_open()))))
    forget(shelf, shelved);
  else if (is_unused && shelved->is_kept)
    let_go(shelf, shelved);
  else if (is_unused)
    module_rest(module);
}

static void shelf_run(void *context) {
  struct shelf *shelf = context;
  while (!shelf->host->should_yield())
    if (shelf->plan.ranges)
      copy_next(shelf);
    else if (!shelf->busy && !list_is_empty(&shelf->pending))
      begin_keepsake(shelf);
    else if (shelf->untidy)
      tidy_next(shelf);
    else
      return;
  shelf->host->job_at(shelf->job, 0);
}

void shelf_tidy(struct shelf *shelf, uint64_t oldest_sequence, uint64_t sequence) {
  shelf->oldest_sequence = oldest_sequence;
  shelf->sequence = sequence;
  if (!shelf->untidy)
    shelf->untidy = shelved_at(shelf, shelf->all.next);
  shelf->host->job_at(shelf->job, 0);
}

void shelf_drop_caches(struct shelf *shelf) {
  TABLE_FOR_EACH (entry, &shelf->by_key) {
    const struct shelved *shelved = entry->value;
    if (shelved->module)
      module_rest(shelved->module);
  }
}

bool shelf_is_idle(const struct shelf *shelf) {
  return !shelf->busy && !shelf->untidy && list_is_empty(&shelf->pending);
}
