formats_dependencies = [
  client_profile, viewer, zlib, dependency('json-c', version: '>= 0.14', include_type: 'system'),
]
formats = declare_dependency(
  dependencies: formats_dependencies,
  link_with: static_library('formats',
    'capture_file_read.c', 'capture_file_write.c', 'detail_listing.c', 'firefox_write.c',
    'flat_profile.c', 'folded_read.c', 'folded_write.c', 'gzip.c', 'input.c', 'input_limits.c',
    'input_stream.c', 'listing.c', 'markup.c', 'output.c', 'output_file.c', 'pprof_read.c',
    'pprof_write.c', 'speedscope_write.c', 'stream_file.c', 'svg.c', 'viewer_json_read.c',
    'wait_listing.c',
    'json_scan.c', 'json_stream.c', 'json_text.c',
    'page_digits.c', 'page_held.c', 'page_read.c', 'page_slots.c', 'page_waits.c', 'page_write.c',
    dependencies: formats_dependencies))
