process_extra = fs.exists('confine.c') ? ['confine.c'] : []
process = declare_dependency(
  dependencies: [proto, loop],
  link_with: static_library('process',
    'line_reader.c', 'procfs.c', 'reaper.c', 'roster.c', 'spawn.c', 'target.c', process_extra,
    dependencies: [proto, loop]))
