sonded_sources = files(
  'agent_service.c',
  'backends.c',
  'connection.c',
  'listener.c',
  'main.c',
  'options.c',
)
if fs.exists('modules.c')
  sonded_sources += files('modules.c')
endif
