command_sources = files('command.c')
sonde_http_sources = command_sources + files('http_main.c', 'push.c', 'serve.c')
sonde_sources = command_sources + files(
  'bench.c',
  'call.c',
  'check.c',
  'debug.c',
  'diff.c',
  'doctor.c',
  'filters.c',
  'gator.c',
  'gdb.c',
  'jit.c',
  'main.c',
  'perf.c',
  'ps.c',
  'query.c',
  'record.c',
  'recorder.c',
  'report.c',
  'sampling.c',
  'stacks.c',
  'status.c',
  'target.c',
  'top.c',
  'trace.c',
  'waits.c',
)
sonde_dependencies = [capture]
