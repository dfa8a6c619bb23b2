# The page's sources become lists of bytes that viewer.c includes. The scripts are joined in this order.
page_sources = {
  'html': files('page.html'),
  'css': files('page.css'),
  'js': files('text.js', 'data.js', 'slots.js', 'forest.js', 'sampling.js', 'view.js', 'functions.js',
    'threads.js', 'waits.js', 'state.js', 'explorer.js', 'clock.js', 'palette.js', 'graph.js', 'tooltip.js',
    'range.js', 'timeline.js', 'lanes.js', 'wait_details.js', 'panel.js', 'page.js', 'controls.js'),
}
page_bytes = []
foreach language, sources : page_sources
  page_bytes += custom_target(input: sources, output: 'page_@0@.inc'.format(language),
    capture: true, command: list_bytes)
endforeach

viewer = declare_dependency(
  link_with: static_library('viewer', 'viewer.c', page_bytes, dependencies: libsonde))
