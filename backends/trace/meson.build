backends += declare_dependency(
  dependencies: driver_pump,
  link_with: static_library('trace', 'control.c', 'scope.c', 'source.c', 'trace.c', 'tracefs.c',
    dependencies: driver_pump))
