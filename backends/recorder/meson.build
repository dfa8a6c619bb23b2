recorder_dependencies = [profile, driver_pump, zlib]
recorder = declare_dependency(
  dependencies: recorder_dependencies,
  link_with: static_library('recorder',
    'archive.c', 'blocks.c', 'dump.c', 'flight.c', 'history.c', 'keepsake.c', 'lookup.c',
    'recorder.c', 'shelf.c', 'store.c', 'store/folder.c', 'store/names.c', 'store/segments.c',
    'store/server.c', 'tape.c',
    dependencies: recorder_dependencies))
backends += recorder
