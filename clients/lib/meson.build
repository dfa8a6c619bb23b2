libsonde = declare_dependency(
  dependencies: proto,
  link_with: static_library('sonde', 'client.c', 'transport.c', dependencies: proto))
