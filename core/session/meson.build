session = declare_dependency(
  dependencies: proto,
  link_with: static_library('session',
    'call.c', 'client_call.c', 'dispatch.c', 'hello.c', 'output.c', 'registry.c', 'session.c',
    dependencies: proto))
