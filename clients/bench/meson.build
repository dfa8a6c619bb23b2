bench_report = declare_dependency(
  dependencies: formats,
  link_with: static_library('bench-report', 'interval.c', 'perf_output.c', 'plot.c', 'render.c', 'results.c',
    dependencies: formats))

sonde_dependencies += [bench_report, dependency('threads'), dependency('dl')]
# The latency suite finds this one by name, even in a stripped program.
sonde_dependencies += declare_dependency(link_args: '-Wl,--export-dynamic-symbol=bench_timed_call')
sonde_sources += files('bare_sample.c', 'debug_suite.c', 'event_switch.c', 'formats_suite.c',
  'gator_suite.c', 'harness.c',
  'jit_suite.c', 'latency_suite.c', 'memory_suite.c', 'modes_suite.c', 'overhead_suite.c', 'perf_run.c', 'perf_suite.c', 'process.c', 'programs.c',
  'recorder_run.c', 'recorder_suite.c', 'requests_suite.c', 'runtimes_suite.c', 'sample_suite.c', 'sampling_suite.c', 'scaling_suite.c',
  'servers.c', 'soak_suite.c', 'sonde_run.c', 'stats.c', 'suites.c', 'targets_suite.c', 'trace_suite.c',
  'trial.c', 'waits_suite.c', 'workload.c')
