sonded_sources = files(
  'agent_service.c',
  'backends.c',
  'connection.c',
  'listener.c',
  'main.c',
  'modules.c',
  'options.c',
)
