gdb_bridge = declare_dependency(
  dependencies: debugger,
  link_with: static_library('gdb-bridge',
    'bridge.c', 'data.c', 'documents.c', 'files.c', 'packet.c', 'points.c', 'running.c', 'signals.c',
    implicit_include_directories: false, dependencies: debugger))
sonde_dependencies += gdb_bridge
