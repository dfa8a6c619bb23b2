interrupter = declare_dependency(
  dependencies: profile,
  link_with: static_library('interrupter',
    'idle_watch.c', 'interrupter.c', 'round.c', 'samples.c', 'source.c',
    dependencies: profile))
backends += interrupter
