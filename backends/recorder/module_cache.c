#include "backends/recorder/module_cache.h"

#include "backends/recorder/store.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "proto/frame.h"
#include <errno.h>
#include <sys/stat.h>

// Limit: files that a recorder remembers. Past it: the least recently used is forgotten.
#define LIMIT_RECORDER_MODULES 4096U
// Limit: modules that a recorder holds open. Past it: the least recently used is closed.
#define LIMIT_RECORDER_OPEN_MODULES 512U
// Limit: one file's names, kept in memory. Past it: no copy is kept there.
#define LIMIT_RECORDER_COPY_BYTES (2 * MIB)

// Limit: deleted files that a recorder holds for their names. Past it: the next is closed.
#define LIMIT_RECORDER_DELETED_BYTES (256 * MIB)

static void module_cache_run(void *context);

int module_cache_init(struct module_cache *cache, const struct sonde_host *host) {
  *cache = (struct module_cache){host, host->job_new(module_cache_run, cache)};
  struct stat root;
  cache->root_device = stat("/", &root) == 0 ? root.st_dev : 0;
  list_init(&cache->all);
  list_init(&cache->pending);
  return cache->job ? 0 : -ENOMEM;
}

static struct cached_module *cached_at(const struct module_cache *cache, struct list *link) {
  return link == &cache->all ? NULL : CONTAINER_OF(link, struct cached_module, link);
}

static void finish_snapshot(struct module_cache *cache) {
  store_forget(cache);
  helper_call_cancel(&cache->copy_call);
  helper_waiter_stop(&cache->waiter);
  cache->is_refreshing = false;
  cache->busy = NULL;
  cache->host->job_at(cache->job, 0);
}

static void let_go(struct module_cache *cache, struct cached_module *cached) {
  if (cache->busy == cached)
    finish_snapshot(cache);
  list_remove(&cached->pending_link);
  cache->held_count -= cached->module != NULL;
  cache->idle_bytes += cached->module ? cached->snapshot.capacity : 0;
  if (cached->holds_space && cached->module)
    cache->deleted_bytes -= cached->module->file.identity.size;
  cached->holds_space = cached->is_leaving = false;
  module_unref(cached->module);
  cached->module = NULL;
}

static void unlink_cached(struct module_cache *cache, struct cached_module *cached) {
  if (cache->untidy == cached)
    cache->untidy = cached_at(cache, cached->link.next);
  list_remove(&cached->link);
}

static void forget(struct module_cache *cache, struct cached_module *cached) {
  let_go(cache, cached);
  unlink_cached(cache, cached);
  table_remove(&cache->by_key, cached->key);
  cache->idle_bytes -= cached->snapshot.capacity;
  cache->bytes -= sizeof *cached + cached->snapshot.capacity;
  buffer_free(&cached->snapshot);
  free(cached);
}

void module_cache_free(struct module_cache *cache) {
  if (!cache->host)
    return;
  while (!list_is_empty(&cache->all))
    forget(cache, cached_at(cache, cache->all.next));
  table_free(&cache->by_key);
  cache->host->job_free(cache->job);
}

static uint64_t hash_text(const char *text) {
  return hash_bytes(text, strlen(text));
}

uint64_t module_cache_kernel_key(void) {
  return hash_text(boot_id()) | 1;
}

// Keys are stored, but never computed again from what is stored: were the hash to change, a module
// would only be kept twice.
static uint64_t key_of(const struct module *module, const sonde_Module *description) {
  if (module->kind == sonde_ModuleKind_MODULE_KERNEL)
    return module_cache_kernel_key();
  bool is_jit = module->kind == sonde_ModuleKind_MODULE_JIT;
  uint64_t parts[] = {hash_text(module->path),
                      hash_bytes(description->build_id.bytes, description->build_id.size),
                      is_jit ? module->created_unix_ns : description->modified_ns,
                      is_jit ? module->id : description->size,
                      is_jit ? 0 : description->inode,
                      module->file.identity.digest};
  return hash_bytes(parts, sizeof parts) | 1;
}

// Takes the snapshot's memory, at its exact size.
static void set_snapshot(struct module_cache *cache, struct cached_module *cached,
                         struct buffer *snapshot) {
  uint8_t *memory = snapshot->failed ? NULL : realloc(snapshot->memory, snapshot->size);
  if (memory) {
    cache->bytes += snapshot->size - cached->snapshot.capacity;
    buffer_free(&cached->snapshot);
    cached->snapshot = (struct buffer){memory, snapshot->size, memory, snapshot->size};
    *snapshot = (struct buffer){0};
  }
  buffer_free(snapshot);
}

struct cached_module *module_cache_find(const struct module_cache *cache, uint64_t key) {
  return table_get(&cache->by_key, key);
}

static struct cached_module *add_entry(struct module_cache *cache,
                                       const sonde_Module *description) {
  if (cache->by_key.count >= LIMIT_RECORDER_MODULES)
    forget(cache, cached_at(cache, cache->all.next));
  struct cached_module *cached = calloc(1, sizeof *cached);
  if (!cached || table_put(&cache->by_key, description->key, cached) < 0) {
    free(cached);
    return NULL;
  }
  cached->key = description->key;
  cache->bytes += sizeof *cached;
  struct buffer snapshot = {0};
  symbol_snapshot_begin(&snapshot, description);
  set_snapshot(cache, cached, &snapshot);
  return cached;
}

static void make_due(struct module_cache *cache, struct cached_module *cached) {
  if (list_is_linked(&cached->pending_link) || cache->busy == cached)
    return;
  bool is_urgent = !cached->kept_ns && cached->module && module_may_be_overwritten(cached->module);
  list_append(is_urgent ? cache->pending.next : &cache->pending, &cached->pending_link);
  cached->due_ns = clock_now_ns();
  cache->host->job_at(cache->job, 0);
}

int module_cache_add(struct module_cache *cache, struct module *module, sonde_Module *description,
                     uint64_t sequence) {
  if (module->kind == sonde_ModuleKind_MODULE_MISSING ||
      module->kind == sonde_ModuleKind_MODULE_RUNTIME)
    return 0;
  description->key = key_of(module, description);
  struct cached_module *cached = module_cache_find(cache, description->key);
  if (cached && !cached->module)
    cache->idle_bytes -= cached->snapshot.capacity;
  if (!cached && !(cached = add_entry(cache, description)))
    return -ENOMEM;
  unlink_cached(cache, cached);
  list_append(&cache->all, &cached->link);
  cached->used_sequence = sequence;
  if (!cached->module) {
    cached->module = module_ref(module);
    cache->held_count++;
  }
  for (struct list *link = cache->all.next; cache->held_count > LIMIT_RECORDER_OPEN_MODULES;
       link = link->next)
    let_go(cache, cached_at(cache, link));
  if (!cached->kept_ns || (store_is_open() && !cached->is_too_large &&
                           clock_now_ns() - cached->kept_ns > STORE_USE_INTERVAL_MS * NS_PER_MS))
    make_due(cache, cached);
  return 0;
}

// A perf map is stored piece by piece, as it grows. False if it has not.
static bool follow_perf_map(struct module_cache *cache) {
  struct cached_module *cached = cache->busy;
  const sonde_Module *description = &cache->copy.description;
  if (cached->is_kept && description->inode == cached->kept_inode &&
      description->size >= cached->kept_size)
    cache->copy.offset = cached->kept_size;
  cached->kept_inode = description->inode;
  cached->kept_size = description->size;
  struct buffer snapshot = {0};
  symbol_snapshot_begin(&snapshot, description);
  set_snapshot(cache, cached, &snapshot);
  return !cached->is_kept || cache->copy.offset != description->size;
}

static void store_failed(struct module_cache *cache, int result) {
  cache->busy->is_kept = false;
  // What is too large, or has been rewritten, will be no better at the next segment. And the
  // kernel's symbols cost too much to read for each refusal of a disk.
  bool is_kernel = cache->busy->key == module_cache_kernel_key();
  cache->busy->is_too_large = is_kernel && result == -EFBIG;
  if (result != -EFBIG && result != -ESTALE && (!is_kernel || result == -EPIPE))
    cache->busy->kept_ns = 0;
  finish_snapshot(cache);
}

static void stored(void *context, struct store_answer *answer);

// Without the snapshot's blocks, it only asks whether the store has them.
static void ask_store(struct module_cache *cache, int blocks_fd) {
  struct store_request request = {STORE_KEEP, cache->copy.is_debug_file,
                                  .offset = cache->copy.offset};
  AUTO_BUFFER struct buffer encoded = {0};
  if (!message_append(&encoded, sonde_Module_fields, &cache->copy.description) || encoded.failed ||
      store_ask(&request, encoded.data, encoded.size, blocks_fd, stored, cache) < 0)
    store_failed(cache, -EPIPE);
}

static void copied(struct helper_call *call, int result, struct helper_data *answer) {
  struct module_cache *cache = CONTAINER_OF(call, struct module_cache, copy_call);
  struct cached_module *cached = cache->busy;
  cache->cpu_ns += answer->cpu_ns;
  if (result < 0) {
    store_failed(cache, result);
  } else if (cache->copy.is_wanted_as_file) {
    ask_store(cache, answer->fds.all[0]);
  } else {
    struct buffer snapshot = {0};
    buffer_append(&snapshot, cached->snapshot.data, cached->snapshot.size);
    buffer_append(&snapshot, answer->bytes.data, answer->bytes.size);
    size_t size = snapshot.size;
    set_snapshot(cache, cached, &snapshot);
    cached->is_kept = cached->snapshot.size == size && cached->module->debug_file.fd < 0;
    finish_snapshot(cache);
  }
}

static void copy_start(struct module_cache *cache, uint64_t most_bytes) {
  const struct module *module = cache->busy->module;
  cache->copy.is_wanted_as_file = store_is_open();
  cache->copy.most_bytes = most_bytes;
  const struct module_file *file = !module                     ? NULL
                                   : cache->copy.is_debug_file ? &module->debug_file
                                                               : &module->file;
  int result = original_copy_start(&cache->copy_call, &cache->copy, file, copied);
  if (result < 0)
    store_failed(cache, result);
}

static void stored(void *context, struct store_answer *answer) {
  struct module_cache *cache = context;
  const struct module *module = cache->busy->module;
  int result = answer->reply.result;
  cache->cpu_ns += answer->reply.cpu_ns;
  if (result == -ENODATA) {
    copy_start(cache, store_most_names_bytes(store_most_bytes()));
  } else if (result < 0) {
    store_failed(cache, result);
  } else if (!cache->copy.is_debug_file && module && module->debug_file.fd >= 0) {
    cache->copy.is_debug_file = true;
    ask_store(cache, -1);
  } else {
    cache->busy->is_kept = true;
    cache->busy->is_too_large = false;
    finish_snapshot(cache);
  }
}

static void make_snapshot(struct module_cache *cache) {
  struct cached_module *cached = cache->busy;
  const struct module *module = cached->module;
  cache->copy = (struct original_copy){0};
  struct cursor snapshot = cursor_make(cached->snapshot.data, cached->snapshot.size);
  if (module)
    module_describe(module, &cache->copy.description);
  else
    symbol_snapshot_describe(&snapshot, &cache->copy.description);
  cache->copy.description.key = cached->key;
  bool has_file = module && module->file.fd >= 0;
  if (store_is_open() && has_file && module->kind == sonde_ModuleKind_MODULE_JIT &&
      follow_perf_map(cache))
    copy_start(cache, store_most_names_bytes(store_most_bytes()));
  else if (!module ||
           (store_is_open() && (has_file || module->kind == sonde_ModuleKind_MODULE_KERNEL)))
    ask_store(cache, -1);
  // Within what does not cost any history.
  else if (cached->is_leaving && cache->idle_bytes < cache->most_copied_bytes / 2)
    copy_start(cache, cache->most_copied_bytes / 2 - cache->idle_bytes);
  else if (module_may_be_overwritten(module) && cache->bytes < cache->most_copied_bytes)
    copy_start(cache, MIN(MIN(LIMIT_RECORDER_COPY_BYTES, cache->most_copied_bytes / 4),
                          cache->most_copied_bytes - cache->bytes));
  else
    finish_snapshot(cache);
}

static void begin_snapshot(struct module_cache *cache) {
  struct cached_module *cached = cache->busy =
      CONTAINER_OF(cache->pending.next, struct cached_module, pending_link);
  list_remove(&cached->pending_link);
  cached->kept_ns = clock_now_ns();
  if (cached->module)
    module_refresh_jit(cached->module);
  cache->is_refreshing = true;
}

// While its process lives, only a look can tell.
static bool perf_map_may_be_behind(const struct cached_module *cached) {
  const struct module *module = cached->module;
  return module->kind == sonde_ModuleKind_MODULE_JIT &&
         (module->file.identity.inode != cached->kept_inode ||
          module->file.identity.size != cached->kept_size || !module_is_gone(module));
}

static bool may_hold(struct module_cache *cache, struct cached_module *cached) {
  const struct module_file *file = &cached->module->file;
  if (cached->module->kind != sonde_ModuleKind_MODULE_FILE || file->fd < 0 || cached->holds_space)
    return true;
  if (file->identity.device != cache->root_device)
    return false;
  if (!module_is_gone(cached->module))
    return true;
  cached->holds_space = cache->deleted_bytes + file->identity.size <= LIMIT_RECORDER_DELETED_BYTES;
  cache->deleted_bytes += cached->holds_space ? file->identity.size : 0;
  return cached->holds_space;
}

// For one that is out of use, and has no snapshot.
static void hold_or_let_go(struct module_cache *cache, struct cached_module *cached) {
  if (may_hold(cache, cached)) {
    module_rest(cached->module);
  } else if (cached->is_leaving || store_is_open()) {
    let_go(cache, cached);
  } else {
    cached->is_leaving = cache->must_tidy_again = true;
    make_due(cache, cached);
  }
}

static void tidy_next(struct module_cache *cache) {
  struct cached_module *cached = cache->untidy;
  cache->untidy = cached_at(cache, cached->link.next);
  struct module *module = cached->module;
  if (store_is_open() && (!cached->kept_ns || (module && perf_map_may_be_behind(cached))))
    make_due(cache, cached);
  if (list_is_linked(&cached->pending_link) || cache->busy == cached)
    return;
  // The vDSO has no file from which it could be stored again, and costs nothing to hold.
  bool is_unused = module && module->references == 1 && module->path[0] != '[' &&
                   (cached->used_sequence + 1 < cache->sequence || module_is_gone(module));
  bool has_nothing_to_keep =
      module && module->kind == sonde_ModuleKind_MODULE_JIT && module->file.fd < 0;
  if (cached->used_sequence < cache->oldest_sequence ||
      (is_unused && cached->is_kept && store_is_open() && module_is_gone(module) &&
       module->kind == sonde_ModuleKind_MODULE_FILE) ||
      (is_unused && has_nothing_to_keep))
    forget(cache, cached);
  else if (is_unused && cached->is_kept)
    let_go(cache, cached);
  else if (is_unused)
    hold_or_let_go(cache, cached);
}

static void module_cache_run(void *context) {
  struct module_cache *cache = context;
  while (!cache->host->should_yield())
    if (cache->is_refreshing &&
        !(cache->busy->module && module_is_refreshing(cache->busy->module))) {
      cache->is_refreshing = false;
      make_snapshot(cache);
    } else if (!cache->busy && !list_is_empty(&cache->pending)) {
      begin_snapshot(cache);
    } else if (cache->untidy) {
      tidy_next(cache);
    } else if (!cache->busy && cache->must_tidy_again) {
      cache->must_tidy_again = false;
      cache->untidy = cached_at(cache, cache->all.next);
    } else {
      if (cache->is_refreshing)
        helper_waiter_start(&cache->waiter, cache->job);
      return;
    }
  cache->host->job_at(cache->job, 0);
}

void module_cache_tidy(struct module_cache *cache, uint64_t oldest_sequence, uint64_t sequence) {
  cache->oldest_sequence = oldest_sequence;
  cache->sequence = sequence;
  // This may be the last call, and a snapshot that is under way can still free its module.
  cache->must_tidy_again |= !module_cache_is_idle(cache);
  if (!cache->untidy)
    cache->untidy = cached_at(cache, cache->all.next);
  cache->host->job_at(cache->job, 0);
}

void module_cache_store_again(struct module_cache *cache) {
  if (cache->busy)
    finish_snapshot(cache);
  LIST_FOR_EACH (link, &cache->all) {
    struct cached_module *cached = cached_at(cache, link);
    cached->is_kept = false;
    if (!cached->is_too_large)
      make_due(cache, cached);
  }
}

void module_cache_shrink(struct module_cache *cache) {
  TABLE_FOR_EACH (entry, &cache->by_key) {
    const struct cached_module *cached = entry->value;
    if (cached->module)
      module_rest(cached->module);
  }
}

bool module_cache_has_due(const struct module_cache *cache, uint64_t time_ns) {
  LIST_FOR_EACH (link, &cache->pending)
    if (CONTAINER_OF(link, struct cached_module, pending_link)->due_ns <= time_ns)
      return true;
  return cache->busy && cache->busy->due_ns <= time_ns;
}

bool module_cache_is_idle(const struct module_cache *cache) {
  return !cache->busy && !cache->untidy && list_is_empty(&cache->pending);
}
