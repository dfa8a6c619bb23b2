recorder_dependencies = [profile, helper, zlib]
recorder = declare_dependency(
  dependencies: recorder_dependencies,
  link_with: static_library('recorder',
    'archive.c', 'blocks.c', 'dump.c', 'history.c', 'listing.c', 'lookup.c', 'module_cache.c',
    'originals.c', 'recorder.c', 'segment_writer.c', 'service.c', 'store.c', 'store/files.c', 'store/folder.c',
    'store/names.c', 'store/segments.c', 'store/server.c', 'symbol_snapshot.c',
    dependencies: recorder_dependencies))
backends += recorder
