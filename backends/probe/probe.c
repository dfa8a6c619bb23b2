#include "backends/probe/probe.h"

#include "backends/probe/heap/heap.h"
#include "backends/probe/latency/latency.h"
#include "backends/probe/prober.h"

static const struct sonde_host *host;

static int probe_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

void probe_backend_configure(const struct source_type *sampler) {
  prober_set_sampler(sampler);
}

bool probe_backend_needs_administration(void) {
  return uprobe_detect(NULL, NULL) != UPROBE_BY_LINK;
}

static void diagnose(struct sonde_probe *probe) {
  struct error error;
  bool works = prober_check(&error) == 0;
  host->report(probe, "probes, for latency and memory", works, works ? "" : error.message);
}

static void start_latency(struct sonde_call *call, const void *request) {
  latency_start(host, call, request);
}

static void add_functions(struct sonde_call *call, const void *request) {
  latency_add_functions(host, call, request);
}

static void start_heap(struct sonde_call *call, const void *request) {
  heap_start(host, call, request);
}

static const struct sonde_method methods[] = {
    {.name = "Latency",
     .id = sonde_ProbeMethod_PROBE_METHOD_LATENCY,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE | SONDE_RIGHT_PROBE,
     SONDE_REQUEST(sonde_LatencyRequest),
     .reply_type = sonde_ProfileStarted_fields,
     .end_type = sonde_ProfileTotals_fields,
     .handle = start_latency},
    {.name = "AddFunctions",
     .id = sonde_ProbeMethod_PROBE_METHOD_ADD_FUNCTIONS,
     .rights = SONDE_RIGHT_PROFILE | SONDE_RIGHT_PROBE,
     SONDE_REQUEST(sonde_LatencyFunctions),
     .reply_type = sonde_LatencyAdded_fields,
     .handle = add_functions},
    {.name = "Heap",
     .id = sonde_ProbeMethod_PROBE_METHOD_HEAP,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_PROFILE | SONDE_RIGHT_PROBE,
     SONDE_REQUEST(sonde_HeapRequest),
     .reply_type = sonde_ProfileStarted_fields,
     .end_type = sonde_ProfileTotals_fields,
     .handle = start_heap},
};

const struct sonde_backend probe_backend = {
    SONDE_BACKEND_HEADER,   .name = "probe",    .version = 1,
    SONDE_METHODS(methods), .init = probe_init, .probe = diagnose,
};
