# The page's sources become lists of bytes that home.c includes.
home_sources = {
  'html': files('page/home.html'),
  'css': files('page/home.css'),
  'js': files('page/server.js', 'page/loads.js', 'page/viewer.js', 'page/recorders.js', 'page/home.js'),
}
home_bytes = []
foreach language, sources : home_sources
  home_bytes += custom_target(input: sources, output: 'home_@0@.inc'.format(language),
    capture: true, command: list_bytes)
endforeach

http_dependencies = [
  recorder_client,
  dependency('libmicrohttpd', version: '>= 0.9.71', include_type: 'system'),
  dependency('libcurl', version: '>= 7.85', include_type: 'system'),
  dependency('gnutls', include_type: 'system'),
]
http_bridge = declare_dependency(
  dependencies: http_dependencies,
  link_with: static_library('http-bridge',
    'checkpoint.c', 'graphs.c', 'guard.c', 'home.c', 'ingest.c', 'job.c', 'listener.c', 'metrics.c',
    'overview.c', 'own_agent.c', 'parameters.c', 'peer.c', 'profiles.c', 'pusher.c', 'pyroscope.c',
    'question.c', 'reply.c', 'scope.c', 'server.c', 'window.c',
    home_bytes,
    dependencies: http_dependencies))
