interrupter = declare_dependency(
  dependencies: profile,
  link_with: static_library('interrupter',
    'idle_watch.c', 'interrupter.c', 'round.c', 'run.c', 'snapshot.c', 'suspension.c', 'tracee.c',
    host_machine.cpu_family() + '.c',
    dependencies: profile))
backends += interrupter
