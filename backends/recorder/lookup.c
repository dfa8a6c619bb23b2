#include "backends/recorder/lookup.h"

#include "backends/recorder/recorder.h"
#include "base/clock.h"
#include "modules/grants.h"
#include "proto/record.h"
#include <errno.h>

// Of a module that only the state folder can have.
struct lookup {
  const struct sonde_host *host;
  struct sonde_call *call;
  struct sonde_job *deadline;
  uint64_t key;
  sonde_Module description;
  int fd;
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
  fd_close(&lookup->fd);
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

static void lookup_finish(struct lookup *lookup, int debug_fd) {
  if (lookup->fd < 0)
    refuse(lookup->host, lookup->call);
  else
    grant(lookup->host, lookup->call,
          module_for_names(&lookup->description, fd_take(&lookup->fd), debug_fd));
  lookup_free(lookup);
}

static void debug_file_recalled(void *context, struct store_answer *answer) {
  lookup_finish(context, fd_take(&answer->fd));
}

static void file_recalled(void *context, struct store_answer *answer) {
  struct lookup *lookup = context;
  if (record_decode(answer->payload, sonde_Module_fields, &lookup->description))
    lookup->fd = fd_take(&answer->fd);
  if (lookup->fd < 0 || !lookup->description.debug_size ||
      store_ask(&(struct store_request){STORE_RECALL, true, .key = lookup->key}, NULL, 0, -1,
                debug_file_recalled, lookup) < 0)
    lookup_finish(lookup, -1);
}

static void recall(const struct sonde_host *host, struct sonde_call *call, uint64_t key) {
  static const struct sonde_call_observer observer = {lookup_cancelled};
  struct lookup *lookup = malloc(sizeof *lookup);
  struct sonde_job *deadline = lookup ? host->job_new(lookup_give_up, lookup) : NULL;
  if (!deadline) {
    free(lookup);
    grant(host, call, NULL);
    return;
  }
  *lookup = (struct lookup){host, call, deadline, key, .fd = -1};
  if (store_wait_ms() >= LIMIT_STORE_WAIT_MS ||
      store_ask(&(struct store_request){STORE_RECALL, .key = key}, NULL, 0, -1, file_recalled,
                lookup) < 0) {
    lookup_give_up(lookup);
    return;
  }
  host->job_at(lookup->deadline, clock_now_ns() + LIMIT_STORE_WAIT_MS * NS_PER_MS);
  host->observe(call, &observer, lookup);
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
  sonde_Module description;
  int fd;
  if (request->key == module_cache_kernel_key())
    grant(host, call, module_for_kernel());
  else if (held && module_readable_fd(held, false) != -ESTALE)
    grant(host, call, module_ref(held));
  else if (cached && !(store_is_open() && cached->is_kept) &&
           (fd = symbol_snapshot_open(cursor_make(cached->snapshot.data, cached->snapshot.size),
                                      false, &description)) >= 0)
    grant(host, call, module_for_names(&description, fd, -1));
  else if (store_is_open())
    recall(host, call, request->key);
  else
    refuse(host, call);
}
