process = declare_dependency(
  dependencies: [proto, loop],
  link_with: static_library('process',
    'cgroup.c', 'confine.c', 'line_reader.c', 'procfs.c', 'reaper.c', 'process_tree.c', 'thread_list.c', 'seize.c',
    'spawn.c', 'target.c',
    'restart.c', 'thread_stop.c', 'tracee.c', 'transfers.c', 'usage.c', 'waits.c',
    host_machine.cpu_family() + '_call.c',
    dependencies: [proto, loop]))
