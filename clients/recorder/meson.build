recorder_client = declare_dependency(
  dependencies: capture,
  link_with: static_library('recorder-client', 'history.c', 'listing.c', 'moment.c',
    'recorders.c', 'replay.c', dependencies: capture))
sonde_dependencies += recorder_client
