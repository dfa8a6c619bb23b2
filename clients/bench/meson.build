bench_report = declare_dependency(
  dependencies: formats,
  link_with: static_library('bench-report', 'perf_output.c', 'plot.c', 'render.c', 'results.c',
    implicit_include_directories: false, dependencies: formats))

sonde_dependencies += [bench_report, dependency('threads'), dependency('dl')]
sonde_sources += files('bare_sample.c', 'harness.c', 'perf_run.c', 'process.c', 'programs.c',
  'requests_suite.c', 'sampling_suite.c', 'scaling_suite.c', 'sonde_run.c', 'suites.c',
  'targets_suite.c', 'workload.c')
foreach name : ['modes', 'perf', 'trace', 'gator', 'debug', 'jit']
  if fs.exists(name + '_suite.c')
    sonde_sources += files(name + '_suite.c')
  endif
endforeach

top = declare_dependency(
  dependencies: capture,
  link_with: static_library('top', '../top/table.c', '../top/terminal.c', '../top/upkeep.c',
    '../top/window.c', implicit_include_directories: false, dependencies: capture))
sonde_dependencies += top
