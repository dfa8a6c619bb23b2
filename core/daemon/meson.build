config_sources = files(
  'config.c',
  'config_line.c',
  'problems.c',
  'recorder_settings.c',
  'relay.c',
  'settings.c',
)

sonded_sources = config_sources + files(
  'agent_service.c',
  'backends.c',
  'capabilities.c',
  'connection.c',
  'listener.c',
  'main.c',
  'modules.c',
  'needs.c',
  'options.c',
  'preflight.c',
  'systemd.c',
)

subdir('service')
