#include "profile/profile_sink.h"

#include "modules/grants.h"
#include "stream/pump.h"
#include <errno.h>

static struct call_sink *own(struct profile_sink *sink) {
  return CONTAINER_OF(sink, struct call_sink, sink);
}

static void call_opened(struct profile_sink *sink, struct profile_stream *stream UNUSED,
                        const sonde_ProfileStarted *started, uint64_t kernel_buffer_bytes UNUSED) {
  own(sink)->host->reply(own(sink)->call, started);
}

static int call_announce(struct profile_sink *sink, struct module *module,
                         sonde_Module *description UNUSED) {
  // A runtime's names go with the samples. A grant would keep them after they have been dropped.
  return module->kind == sonde_ModuleKind_MODULE_RUNTIME ? 0
                                                         : grants_add(own(sink)->grants, module);
}

static bool call_take(struct profile_sink *sink, struct buffer *backlog) {
  return stream_flush(own(sink)->host, own(sink)->call, backlog);
}

static void call_ended(struct profile_sink *sink, const sonde_ProfileTotals *totals) {
  own(sink)->host->stream_end(own(sink)->call, totals);
}

static void call_failed(struct profile_sink *sink, int error, const char *sentence) {
  own(sink)->host->fail(own(sink)->call, error, "%s", sentence);
}

int call_sink_init(struct call_sink *sink, const struct sonde_host *host, struct sonde_call *call) {
  *sink = (struct call_sink){{call_opened, call_announce, call_take, call_ended, call_failed, true},
                             host,
                             call,
                             grants_for_session(host->call_session(call))};
  return sink->grants ? 0 : -ENOMEM;
}

void call_sink_free(struct call_sink *sink) {
  grants_unref(sink->grants);
}
