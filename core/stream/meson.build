stream = declare_dependency(
  dependencies: proto,
  link_with: static_library('stream', 'pump.c', dependencies: proto))
