#include "daemon/backends.h"

#include "backends/debug/debug.h"
#include "backends/debug/stacks.h"
#include "backends/gator/gator.h"
#include "backends/interrupter/interrupter.h"
#include "backends/jit/jit.h"
#include "backends/launcher/launcher.h"
#include "backends/perftool/perftool.h"
#include "backends/probe/probe.h"
#include "backends/recorder/service.h"
#include "backends/sampler/bpf/source.h"
#include "backends/sampler/plugin_source.h"
#include "backends/sampler/sampler.h"
#include "backends/symbols/symbols.h"
#include "backends/trace/trace.h"
#include "budget/cpu_budget.h"
#include "budget/memory_budget.h"
#include "daemon/agent_service.h"
#include "daemon/modules.h"
#include "loop/job.h"
#include "loop/loop.h"
#include "session/session.h"

static const struct sonde_backend *const built_in[] = {
    &agent_backend,       &launcher_backend, &symbols_backend,  &sampler_backend,
    &interrupter_backend, &perftool_backend, &trace_backend,    &gator_backend,
    &debug_backend,       &jit_backend,      &recorder_backend, &probe_backend,
};

static int reserve_if_admitted(uint64_t bytes) {
  struct error error;
  int result = memory_budget_admit(bytes, &error);
  if (result == 0)
    memory_budget_reserve(bytes);
  return result;
}

static struct sonde_host host = {
    .job_new = job_new,
    .job_free = job_free,
    .job_at = job_at,
    .job_watch = job_watch,
    .job_stop = job_stop,
    .should_yield = loop_should_yield,
    .report = agent_service_report,
    .sources = &plugin_source_host,
    .memory_reserve = reserve_if_admitted,
    .memory_release = memory_budget_release,
};

int backends_register(struct registry *registry, const struct agent_options *options,
                      struct error *error) {
  session_fill_host(&host);
  agent_service_set_registry(registry);
  agent_cpu_budget_set(options->cpu_budget_ppm);
  memory_budget_set(options->memory_budget_bytes);
  if (options_backend_enabled(options, sampler_backend.name))
    stacks_use_sampler(&bpf_source);
  probe_backend_configure(&bpf_source);
  int result = 0;
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(built_in); i++)
    if (options_backend_enabled(options, built_in[i]->name))
      result = registry_add(registry, built_in[i], &host, error);
  if (result == 0 && options_backend_enabled(options, recorder_backend.name))
    result = recorder_service_configure(
        &(struct recorder_service_settings){&sampler_source, !options->stdio, options->state_folder,
                                            options->state_bytes, options->recorders,
                                            options->recorder_count},
        error);
  for (size_t i = 0; result == 0 && i < options->module_count; i++)
    result = modules_load(registry, &host, options->modules[i], error);
  return result;
}

void backends_shut_down(void) {
  recorder_service_shut_down();
}

bool backends_are_busy(void) {
  return recorder_service_is_busy();
}
