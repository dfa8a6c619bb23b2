#include "backends/probe/latency/search.h"

#include "base/hash.h"
#include <errno.h>

// Limit: searches of a capture's files that wait for a helper. Past it: refused, or a caller's
// calls are counted as lost.
#define LIMIT_LATENCY_SEARCHES 256U

struct search {
  struct list link;
  struct helper_call call;
  struct probe_file *file;
  struct sonde_call *asker;
  bool has_more;
  struct timed_function *callee; // whose direct callers are sought
};

uint64_t latency_caller_key(const struct probe_file *file, uint64_t return_offset,
                            uint64_t number) {
  return hash_u64(return_offset << 16 | number) ^ file->module->id;
}

static void search_end(struct search *search, int result, const sonde_LatencyAdded *added) {
  struct latency *latency = latency_of(search->file->prober);
  if (search->asker && result < 0)
    latency->host->fail(search->asker, result, "%s was not searched for functions: %s",
                        search->file->module->path,
                        result == -E2BIG ? "they need too many probes" : strerror(-result));
  else if (search->asker)
    latency->host->reply(search->asker, added);
  if (search->callee && search->callee->callers == CALLERS_SOUGHT) {
    size_t number = (size_t)(search->callee - latency->functions);
    search->callee->callers = result < 0 ? CALLERS_OPEN : CALLERS_WATCHED;
    search->callee->watched_begun = latency->counts[number].begun;
    latency->counts[number].learns_callers = true;
  }
  helper_call_cancel(&search->call);
  list_remove(&search->link);
  latency->search_count--;
  free(search);
}

static int site_add(struct search *search, const struct probe_site *site) {
  struct latency *latency = latency_of(search->file->prober);
  uint64_t number = site->cookie & SITE_NUMBER_MASK;
  struct timed_function *function = &latency->functions[number];
  if (site->cookie & SITE_ENTRY && !function->is_known) {
    function->is_known = true;
    function->is_go = site->cookie & SITE_IS_GO;
    function->first_armed_ns = latency->prober.groups[site->group].armed_ns;
    function->first_suspended_ns = latency->prober.groups[site->group].suspended_ns;
  }
  uint64_t key = latency_caller_key(
      search->file, site->offset - (uint8_t)(site->cookie >> SITE_SKIPPED_SHIFT), number);
  // A caller that was learned is there already.
  bool is_unasked = site->cookie & SITE_IN_CALLER && (search->callee || search->asker);
  if (is_unasked && table_get(&latency->callers, key))
    return 0;
  if (is_unasked && table_put(&latency->callers, key, search->file) < 0)
    return -ENOMEM;
  return probe_file_add_site(search->file, *site);
}

static void searched(struct helper_call *call, int result, struct helper_data *answer) {
  struct search *search = CONTAINER_OF(call, struct search, call);
  const struct sites_answer *found = (const void *)answer->bytes.data;
  size_t count = result < 0 ? 0 : (answer->bytes.size - sizeof *found) / sizeof *found->sites;
  for (size_t i = 0; result == 0 && i < count; i++)
    result = site_add(search, &found->sites[i]);
  if (search->asker ? !search->has_more || result < 0 : !search->file->is_busy)
    probe_file_done(search->file);
  search_end(search, result, result < 0 ? NULL : &found->added);
}

int latency_search(struct probe_file *file, struct sonde_call *asker,
                   struct sites_request *request) {
  struct latency *latency = latency_of(file->prober);
  struct search *search =
      latency->search_count < LIMIT_LATENCY_SEARCHES ? malloc(sizeof *search) : NULL;
  if (!search)
    return -ENOBUFS;
  *search = (struct search){.file = file, asker, request->wanted.has_more};
  if (request->callee_address)
    search->callee = &latency->functions[request->caller_cookie & SITE_NUMBER_MASK];
  list_append(&latency->searches, &search->link);
  latency->search_count++;
  if (asker)
    probe_file_reopen(file);
  for (size_t i = 0; i < request->wanted.functions_count; i++) {
    const sonde_LatencyFunction *wanted = &request->wanted.functions[i];
    struct timed_function *function = &latency->functions[wanted->number];
    if (wanted->role == sonde_LatencyRole_LATENCY_TAIL_CALLEE ||
        wanted->role == sonde_LatencyRole_LATENCY_IMPORT)
      continue;
    function->file = function->copy_count++ ? NULL : file;
    function->address = wanted->address;
  }
  request->uses_events = latency->prober.load.attach_type != UPROBE_BY_LINK;
  int result = probe_file_call_with(file, &search->call, latency_find_sites, request,
                                    sizeof *request, searched);
  if (result < 0)
    search_end(search, result, NULL);
  return 0;
}

void latency_cancel_searches(struct latency *latency) {
  LIST_FOR_EACH (link, &latency->searches)
    search_end(CONTAINER_OF(link, struct search, link), -ECANCELED, NULL);
}
