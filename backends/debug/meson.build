debug_backend_dependencies = [profile]
debug_backend = declare_dependency(
  dependencies: debug_backend_dependencies,
  link_with: static_library('debug-backend',
    'attach.c', 'breakpoints.c', 'control.c', 'debug.c', 'debug_system.c', 'debuggee.c',
    'eligibility.c', 'events.c', 'frames.c', 'functions.c', 'image_scan.c', 'images.c', 'inspect.c',
    'invocation.c', 'launched.c', 'locals.c', 'queued_trap.c',
    'reconcile.c', 'relay.c', 'schedule.c', 'site_table.c',
    'sites.c', 'stacks.c', 'stacks_sampler.c', 'stops.c',
    'tracer.c', 'tracer_host.c', 'untracked.c', 'watchdog.c', 'watcher.c',
    host_machine.cpu_family() + '.c',
    host_machine.cpu_family() == 'aarch64' ? 'aarch64_code.c' : [],
    dependencies: debug_backend_dependencies))
backends += debug_backend
