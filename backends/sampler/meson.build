sampler = declare_dependency(
  dependencies: profile,
  link_with: static_library('sampler',
    'attach.c', 'capture.c', 'event.c', 'pace.c', 'perf_record.c', 'perf_system.c', 'reader.c',
    'rings.c', 'sampler.c', 'sighting.c', 'wall.c', host_machine.cpu_family() + '.c',
    dependencies: profile))
backends += sampler
