#include "backends/recorder/lookup.h"

#include "backends/recorder/recorder.h"
#include "base/clock.h"
#include "modules/grants.h"
#include "proto/record.h"
#include <errno.h>

// Of a module that the recorder does not hold, or whose file something has happened to.
struct lookup {
  const struct sonde_host *host;
  struct sonde_call *call;
  struct sonde_job *deadline; // for the store
  struct helper_call helper_call;
  uint64_t key;
  struct module *held;
  sonde_Module description;
  int fd, debug_fd;
};

// Takes the reference to `module`, which may be NULL.
static void grant(const struct sonde_host *host, struct sonde_call *call, struct module *module) {
  struct grants *grants = module ? grants_for_session(host->call_session(call)) : NULL;
  if (grants && grants_add(grants, module) == 0) {
    sonde_Module description;
    module_describe(module, &description);
    host->reply(call, &description);
  } else {
    host->fail(call, -ENOMEM, "the agent has too many files open, or too little memory");
  }
  grants_unref(grants);
  module_unref(module);
}

static void refuse(const struct sonde_host *host, struct sonde_call *call) {
  host->fail(call, -ENOENT, "it has since been changed or deleted, and the recorder has no copy");
}

static void lookup_free(struct lookup *lookup) {
  store_forget(lookup);
  lookup->host->job_free(lookup->deadline);
  helper_call_cancel(&lookup->helper_call);
  module_unref(lookup->held);
  helper_close(&lookup->fd);
  helper_close(&lookup->debug_fd);
  free(lookup);
}

static void lookup_give_up(void *context) {
  struct lookup *lookup = context;
  lookup->host->fail(lookup->call, -ETIMEDOUT, "the disk of the state folder is not answering");
  lookup_free(lookup);
}

static void lookup_cancelled(void *context) {
  struct lookup *lookup = context;
  lookup->host->fail(lookup->call, -ECANCELED, "the call was cancelled");
  lookup_free(lookup);
}

static void lookup_finish(struct lookup *lookup) {
  if (lookup->fd < 0)
    refuse(lookup->host, lookup->call);
  else
    grant(lookup->host, lookup->call,
          module_for_names(&lookup->description, fd_take(&lookup->fd), fd_take(&lookup->debug_fd)));
  lookup_free(lookup);
}

static void store_recall(struct lookup *lookup, bool is_debug_file, store_handler *handler) {
  if (store_wait_ms() >= LIMIT_STORE_WAIT_MS ||
      store_ask(&(struct store_request){STORE_RECALL, is_debug_file, .key = lookup->key}, NULL, 0,
                -1, handler, lookup) < 0)
    lookup_give_up(lookup);
  else
    lookup->host->job_at(lookup->deadline, clock_now_ns() + LIMIT_STORE_WAIT_MS * NS_PER_MS);
}

static void debug_file_recalled(void *context, struct store_answer *answer) {
  struct lookup *lookup = context;
  lookup->debug_fd = fd_take(&answer->fd);
  lookup_finish(lookup);
}

// The file itself has more to tell than its snapshot.
static void original_found(struct helper_call *call, int found, struct helper_data *answer) {
  struct lookup *lookup = CONTAINER_OF(call, struct lookup, helper_call);
  if (found > 0 && found & ORIGINAL_FILE) {
    helper_close(&lookup->fd);
    lookup->fd = helper_fds_take(&answer->fds, 0);
  }
  if (found > 0 && found & ORIGINAL_DEBUG_FILE)
    lookup->debug_fd = helper_fds_take(&answer->fds, answer->fds.count - 1);
  if (store_is_open() && lookup->fd >= 0 && lookup->debug_fd < 0 && lookup->description.debug_size)
    store_recall(lookup, true, debug_file_recalled);
  else
    lookup_finish(lookup);
}

static void original_find(struct lookup *lookup) {
  int result =
      lookup->description.kind == sonde_ModuleKind_MODULE_FILE && lookup->description.path[0]
          ? original_find_start(&lookup->helper_call, &lookup->description, lookup->fd,
                                original_found)
          : -ENOENT;
  if (result < 0)
    original_found(&lookup->helper_call, result, NULL);
}

static void file_recalled(void *context, struct store_answer *answer) {
  struct lookup *lookup = context;
  lookup->host->job_stop(lookup->deadline);
  sonde_Module description;
  if (record_decode(answer->payload, sonde_Module_fields, &description) && description.path[0]) {
    lookup->description = description;
    fd_close(&lookup->fd);
    lookup->fd = fd_take(&answer->fd);
  }
  original_find(lookup);
}

static void snapshot_find(struct lookup *lookup) {
  if (store_is_open())
    store_recall(lookup, false, file_recalled);
  else
    original_find(lookup);
}

static void held_verified(struct helper_call *call, int result, struct helper_data *answer) {
  struct lookup *lookup = CONTAINER_OF(call, struct lookup, helper_call);
  if (result < 0) {
    snapshot_find(lookup);
    return;
  }
  module_file_read_finish(&lookup->held->file, answer);
  grant(lookup->host, lookup->call, module_ref(lookup->held));
  lookup_free(lookup);
}

static void lookup_begin(const struct sonde_host *host, struct sonde_call *call, uint64_t key,
                         const struct cached_module *cached) {
  static const struct sonde_call_observer observer = {lookup_cancelled};
  struct lookup *lookup = malloc(sizeof *lookup);
  struct sonde_job *deadline = lookup ? host->job_new(lookup_give_up, lookup) : NULL;
  if (!deadline) {
    free(lookup);
    grant(host, call, NULL);
    return;
  }
  *lookup = (struct lookup){host, call, deadline, .key = key, .fd = -1, .debug_fd = -1};
  host->observe(call, &observer, lookup);
  if (cached) {
    lookup->held = module_ref(cached->module);
    int fd = symbol_snapshot_open(cursor_make(cached->snapshot.data, cached->snapshot.size), false,
                                  &lookup->description);
    lookup->fd = MAX(fd, -1);
  }
  if (!lookup->held ||
      module_file_read_start(&lookup->held->file, &lookup->helper_call, 0, 0, held_verified) < 0)
    snapshot_find(lookup);
}

void lookup_start(const struct sonde_host *host, struct sonde_call *call,
                  const sonde_RecorderModule *request) {
  struct error error;
  const struct recorder *recorder = recorders_find(request->id, &error);
  if (!recorder) {
    host->fail(call, -ENOENT, "%s", error.message);
    return;
  }
  const struct cached_module *cached = module_cache_find(&recorder->writer.cache, request->key);
  struct module *held = cached ? cached->module : NULL;
  if (request->key == module_cache_kernel_key())
    grant(host, call, module_for_kernel());
  else if (held && (held->kind != sonde_ModuleKind_MODULE_FILE ||
                    (held->file.is_local && module_file_is_untouched(&held->file))))
    grant(host, call, module_ref(held));
  else
    lookup_begin(host, call, request->key, cached);
}
