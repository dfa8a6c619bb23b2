heap_estimate = declare_dependency(
  dependencies: formats,
  link_with: static_library('heap-estimate',
    'calibration.c', 'estimate.c', 'gaps.c', 'growth.c', 'observations.c', 'touchers.c',
    'weights.c', dependencies: formats))
