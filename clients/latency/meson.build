latency_client = declare_dependency(
  dependencies: capture,
  link_with: static_library('latency-client', 'pattern.c', 'report.c', 'selection.c',
    'slow_calls.c', 'timings.c', dependencies: capture))
sonde_dependencies += latency_client
