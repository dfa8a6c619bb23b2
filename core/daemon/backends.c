#include "daemon/backends.h"

#include "backends/launcher/launcher.h"
#include "backends/sampler/sampler.h"
#include "backends/symbols/symbols.h"
#include "daemon/agent_service.h"
#include "loop/job.h"
#include "loop/loop.h"
#include "session/session.h"

#if __has_include("daemon/modules.h")
#include "daemon/modules.h"
#endif
#if __has_include("backends/interrupter/interrupter.h")
#include "backends/interrupter/interrupter.h"
#define HAS_INTERRUPTER
#endif
#if __has_include("backends/perftool/perftool.h")
#include "backends/perftool/perftool.h"
#define HAS_PERFTOOL
#endif
#if __has_include("backends/trace/trace.h")
#include "backends/trace/trace.h"
#define HAS_TRACE
#endif
#if __has_include("backends/gator/gator.h")
#include "backends/gator/gator.h"
#define HAS_GATOR
#endif
#if __has_include("backends/debug/debug.h")
#include "backends/debug/debug.h"
#define HAS_DEBUG
#endif
#if __has_include("backends/jit/jit.h")
#include "backends/jit/jit.h"
#define HAS_JIT
#endif

static const struct sonde_backend *const built_in[] = {
    &agent_backend,       &launcher_backend, &symbols_backend, &sampler_backend,
#ifdef HAS_INTERRUPTER
    &interrupter_backend,
#endif
#ifdef HAS_PERFTOOL
    &perftool_backend,
#endif
#ifdef HAS_TRACE
    &trace_backend,
#endif
#ifdef HAS_GATOR
    &gator_backend,
#endif
#ifdef HAS_DEBUG
    &debug_backend,
#endif
#ifdef HAS_JIT
    &jit_backend,
#endif
};

static struct sonde_host host = {
    .job_new = job_new,
    .job_free = job_free,
    .job_at = job_at,
    .job_watch = job_watch,
    .job_stop = job_stop,
    .should_yield = loop_should_yield,
    .report = agent_service_report,
};

int backends_register(struct registry *registry, const struct agent_options *options UNUSED,
                      struct error *error) {
  session_fill_host(&host);
  agent_service_set_registry(registry);
  int result = 0;
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(built_in); i++)
    result = registry_add(registry, built_in[i], &host, error);
#if __has_include("daemon/modules.h")
  for (size_t i = 0; result == 0 && i < options->module_count; i++)
    result = modules_load(registry, &host, options->modules[i], error);
#endif
  return result;
}
