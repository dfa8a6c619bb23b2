run = declare_dependency(
  dependencies: libsonde,
  link_with: static_library('run', 'arguments.c', 'interrupts.c', 'launch.c', 'run.c',
    dependencies: libsonde))
