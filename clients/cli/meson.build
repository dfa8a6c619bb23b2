sonde_sources = files(
  'diff.c',
  'doctor.c',
  'main.c',
  'ps.c',
  'query.c',
  'record.c',
  'report.c',
  'status.c',
)
sonde_dependencies = [capture]
foreach name : ['top', 'bench', 'perf', 'trace', 'gator', 'debug', 'stacks', 'gdb', 'jit', 'call']
  if fs.exists(name + '.c')
    sonde_sources += files(name + '.c')
  endif
endforeach
