process = declare_dependency(
  dependencies: [proto, loop],
  link_with: static_library('process',
    'line_reader.c', 'procfs.c', 'reaper.c', 'spawn.c', 'target.c',
    dependencies: [proto, loop]))
