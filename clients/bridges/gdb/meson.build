gdb_bridge_sources = files(
  'bridge.c', 'data.c', 'documents.c', 'files.c', 'packet.c', 'points.c', 'running.c', 'signals.c',
  'thread_local.c', 'threads.c')
gdb_bridge = declare_dependency(
  dependencies: debugger,
  link_with: static_library('gdb-bridge', gdb_bridge_sources,
    dependencies: debugger))
sonde_dependencies += gdb_bridge
