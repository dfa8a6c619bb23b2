perftool = declare_dependency(
  dependencies: [budget, process],
  link_with: static_library('perftool',
    'command_line.c', 'standard_error.c', 'event_list.c', 'perftool.c', 'pipe_format.c', 'run.c',
    'system.c',
    dependencies: process))
backends += perftool
