capture_dependencies = [run, formats, heap_estimate]
capture = declare_dependency(
  dependencies: capture_dependencies,
  link_with: static_library('capture', 'capture.c', 'destinations.c', 'quality.c',
    dependencies: capture_dependencies))
