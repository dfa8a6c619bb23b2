subdir('bpf')
sampler = declare_dependency(
  dependencies: profile,
  link_with: static_library('sampler',
    'core_pmu.c', 'cpu_watch.c', 'event.c', 'perf_system.c', 'plugin_source.c', 'sampler.c', 'tracepoints.c',
    'perf/attach.c', 'perf/perf_source.c', 'perf/period.c', 'perf/reader.c', 'perf/record.c',
    'perf/rings.c', 'perf/tasks.c', bpf_sources,
    dependencies: profile))
backends += sampler
