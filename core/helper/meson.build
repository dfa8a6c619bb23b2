helper = declare_dependency(
  dependencies: [budget, process],
  link_with: static_library('helper',
    'call.c', 'helper.c', 'packet.c', 'tracer_link.c', 'worker.c',
    dependencies: process))
