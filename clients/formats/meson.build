# The page's sources become lists of bytes that page_write.c includes.
page_sources = {
  'html': files('page/page.html'),
  'css': files('page/page.css'),
  'js': files('page/slots.js', 'page/model.js', 'page/text.js', 'page/clock.js', 'page/palette.js',
    'page/graph.js', 'page/tooltip.js', 'page/threads.js', 'page/range.js', 'page/timeline.js',
    'page/main.js'),
}
page_bytes = []
foreach language, sources : page_sources
  page_bytes += custom_target(input: sources, output: 'page_@0@.inc'.format(language),
    capture: true, command: list_bytes)
endforeach

formats_dependencies = [
  client_profile, zlib, dependency('json-c', version: '>= 0.14', include_type: 'system'),
]
formats = declare_dependency(
  dependencies: formats_dependencies,
  link_with: static_library('formats',
    'folded_read.c', 'folded_write.c', 'gzip.c', 'input.c', 'listing.c', 'markup.c', 'output.c',
    'output_file.c', 'pprof_read.c', 'pprof_write.c', 'stream_file.c', 'svg.c',

    'page_read.c', 'page_slots.c', 'page_write.c', page_bytes,
    dependencies: formats_dependencies))
