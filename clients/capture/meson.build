capture_dependencies = [libsonde, formats, symbols]
capture = declare_dependency(
  dependencies: capture_dependencies,
  link_with: static_library('capture',
    'arguments.c', 'capture.c', 'destinations.c', 'interrupts.c', 'kernel_cache.c',
    'kernel_symbols.c', 'labels.c', 'launch.c', 'namer.c', 'quality.c', 'recording.c', 'sources.c',
    dependencies: capture_dependencies))
