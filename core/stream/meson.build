stream_extra = fs.exists('driver_pump.c') ? ['driver_pump.c'] : []
stream = declare_dependency(
  dependencies: proto,
  link_with: static_library('stream', 'pump.c', stream_extra, dependencies: proto))
