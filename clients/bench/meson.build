bench_report = declare_dependency(
  dependencies: formats,
  link_with: static_library('bench-report', 'plot.c', 'render.c', 'results.c',
    implicit_include_directories: false, dependencies: formats))

sonde_dependencies += bench_report
sonde_sources += files('harness.c', 'process.c', 'suites.c', 'workload.c')
foreach name : ['modes', 'perf', 'trace', 'gator', 'debug', 'jit']
  if fs.exists(name + '_suite.c')
    sonde_sources += files(name + '_suite.c')
  endif
endforeach
