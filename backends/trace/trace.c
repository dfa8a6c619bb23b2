#include "backends/trace/trace.h"

#include "backends/trace/source.h"
#include "backends/trace/tracefs.h"
#include "helper/call.h"

static const struct sonde_host *host;

// Nobody is being served yet, so the rare wait for an abandoned instance holds nobody up.
static int trace_init(const struct sonde_host *given) {
  host = given;
  struct error error;
  AUTO_CLOSE int root = tracefs_open(&error);
  if (root >= 0)
    tracefs_sweep(root);
  return 0;
}

static void trace_probe(struct sonde_probe *probe) {
  struct error error;
  int root = tracefs_open(&error);
  bool works = root >= 0 && tracefs_shares_our_pids();
  host->report(probe, "tracing kernel events", works,
               works      ? ""
               : root < 0 ? error.message
                          : "only with -a; for other targets, run the agent in the host's pid "
                            "namespace");
  helper_close(&root); // which unmounts a private mount
}

static void start(struct sonde_call *call, const void *request) {
  trace_source_start(host, call, request);
}

static void list(struct sonde_call *call, const void *request) {
  trace_source_list(host, call, request);
}

static const struct sonde_method methods[] = {
    {.name = "Start",
     .id = sonde_TraceMethod_TRACE_METHOD_START,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_TRACE,
     SONDE_REQUEST(sonde_TraceRequest),
     .reply_type = sonde_TraceStarted_fields,
     .end_type = sonde_DriverTotals_fields,
     .handle = start},
    {.name = "List",
     .id = sonde_TraceMethod_TRACE_METHOD_LIST,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_TRACE,
     SONDE_REQUEST(sonde_TraceListRequest),
     .handle = list},
};

const struct sonde_backend trace_backend = {
    SONDE_BACKEND_HEADER,   .name = "trace",    .version = 1,
    SONDE_METHODS(methods), .init = trace_init, .probe = trace_probe,
};
