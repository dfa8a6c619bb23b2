profile = declare_dependency(
  dependencies: modules,
  link_with: static_library('profile',
    'address_space.c',
    'profile_sink.c',
    'profile_stream.c',
    'stack_copy.c',
    'stack_table.c',
    'tracker.c',
    'walk.c',
    dependencies: modules))
