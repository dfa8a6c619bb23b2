#include "daemon/runtime_query.h"

#include "base/text.h"
#include "helper/call.h"
#include "proto/agent.pb.h"
#include "runtimes/list.h"
#include "runtimes/search.h"
#include <errno.h>
#include <stdio.h>

struct runtime_query {
  struct helper_call helper_call;
  const struct sonde_host *host;
  struct sonde_call *call;
  uint32_t pid;
};

static int describe_in_helper(struct helper_data *request, struct helper_data *answer) {
  struct runtime_build build;
  int result = runtime_search_process((const void *)request->bytes.data, &build);
  const struct runtime *runtime = runtime_of_kind(build.kind);
  sonde_Finding finding = {"agent", "a language runtime", false,
                           "it has none that sonde knows, and gets native frames"};
  if (runtime) {
    snprintf(finding.subject, sizeof finding.subject, "%s %s", runtime->name, build.version);
    finding.works = build.is_known && build.is_attached;
    if (!build.is_known)
      snprintf(finding.detail, sizeof finding.detail, "sonde knows %s; this gets native frames",
               runtime->versions);
    else
      TEXT_COPY(finding.detail, !build.is_attached
                                    ? "it has yet to start, or the agent may not read its memory"
                                : runtime->frames ? "running threads need BPF, or --mode interrupt"
                                                  : "");
    text_make_printable(finding.subject);
  }
  buffer_append(&answer->bytes, &finding, sizeof finding);
  return result;
}

static void finish(struct runtime_query *query, int result, const void *finding) {
  if (result < 0)
    query->host->fail(query->call, result, "cannot look into process %u: %s", query->pid,
                      strerror(result == -ENOENT ? ESRCH : -result));
  else
    query->host->reply(query->call, finding);
  helper_call_cancel(&query->helper_call);
  free(query);
}

static void on_answer(struct helper_call *call, int result, struct helper_data *answer) {
  finish(CONTAINER_OF(call, struct runtime_query, helper_call),
         result == 0 && answer->bytes.size != sizeof(sonde_Finding) ? -EPROTO : result,
         answer->bytes.data);
}

static void on_cancel(void *query) {
  finish(query, -ECANCELED, NULL);
}

void runtime_query_start(const struct sonde_host *host, struct sonde_call *call, uint32_t pid) {
  static const struct sonde_call_observer observer = {on_cancel};
  struct runtime_query *query = malloc(sizeof *query);
  if (!query) {
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *query = (struct runtime_query){.host = host, .call = call, .pid = pid};
  struct fs_view view = {{pid}};
  struct helper_request request = {describe_in_helper, &view, sizeof view,
                                   helper_key(HELPER_KEY_VIEW, pid)};
  host->observe(call, &observer, query);
  int result = helper_call_start(&query->helper_call, &request, on_answer);
  if (result < 0)
    finish(query, result, NULL);
}
