#include "backends/perftool/perftool.h"

#include "backends/perftool/run.h"
#include "backends/perftool/system.h"

static const struct sonde_host *host;

static int perftool_init(const struct sonde_host *given) {
  host = given;
  perf_runs_init(host);
  return 0;
}

static void perftool_probe(struct sonde_probe *probe) {
  bool works = perf_is_installed();
  host->report(probe, "supervised perf", works, works ? "" : PERF_MISSING_TEXT);
}

static void collect(struct sonde_call *call, const void *request) {
  perf_run_start(call, request, PERF_FORM_COLLECT);
}

static void stream(struct sonde_call *call, const void *request) {
  perf_run_start(call, request, PERF_FORM_STREAM);
}

static void stop(struct sonde_call *call, const void *request) {
  perf_run_stop(call, request);
}

static const struct sonde_method methods[] = {
    {.name = "Collect",
     .id = sonde_PerfMethod_PERF_METHOD_COLLECT,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_PerfRequest),
     .reply_type = sonde_PerfStarted_fields,
     .end_type = sonde_PerfExit_fields,
     .handle = collect},
    {.name = "Stream",
     .id = sonde_PerfMethod_PERF_METHOD_STREAM,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_PerfRequest),
     .reply_type = sonde_PerfStarted_fields,
     .end_type = sonde_PerfExit_fields,
     .handle = stream},
    {.name = "Stop",
     .id = sonde_PerfMethod_PERF_METHOD_STOP,
     .flags = SONDE_METHOD_DURING_SHUTDOWN,
     .rights = SONDE_RIGHT_PROFILE,
     SONDE_REQUEST(sonde_PerfStopRequest),
     .handle = stop},
};

const struct sonde_backend perftool_backend = {
    SONDE_BACKEND_HEADER,   .name = "perftool",    .version = 1,
    SONDE_METHODS(methods), .init = perftool_init, .probe = perftool_probe,
};
