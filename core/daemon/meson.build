config_sources = files(
  'config.c',
  'config_line.c',
  'problems.c',
  'recorder_settings.c',
  'relay.c',
  'runtime_query.c',
  'settings.c',
)

agent_sources = config_sources + files(
  'agent_service.c',
  'backends.c',
  'capabilities.c',
  'connection.c',
  'listener.c',
  'main.c',
  'needs.c',
  'options.c',
  'preflight.c',
  'process_list.c',
  'systemd.c',
)

sonded_sources = agent_sources + files('modules.c')
static_agent_sources = files('static_lookups.c', 'static_modules.c')
static_agent_wraps = []
foreach function : ['freeaddrinfo', 'gai_strerror', 'getaddrinfo', 'getgrnam', 'getnameinfo']
  static_agent_wraps += '-Wl,--wrap=' + function
endforeach
if is_musl
  static_agent_sources += files('../../packaging/musl/glibc.c')
  static_agent_wraps += '-Wl,--wrap=sysconf'
endif

subdir('service')
