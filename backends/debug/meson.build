debug_backend_dependencies = [profile]
debug_backend = declare_dependency(
  dependencies: debug_backend_dependencies,
  link_with: static_library('debug-backend',
    'attach.c', 'breakpoints.c', 'control.c', 'debug.c', 'debug_system.c', 'debuggee.c', 'frames.c',
    'functions.c', 'guardian.c', 'images.c', 'inspect.c', 'invocation.c', 'launch.c', 'locals.c',
    'schedule.c', 'sites.c', 'stops.c', 'strays.c', 'watcher.c', host_machine.cpu_family() + '.c',
    host_machine.cpu_family() == 'aarch64' ? 'aarch64_code.c' : [],
    dependencies: debug_backend_dependencies))
backends += debug_backend
