stacks_dependencies = [proto, budget, loop, process, stream, elf, unwind]
stacks = declare_dependency(
  dependencies: stacks_dependencies,
  link_with: static_library('stacks',
    'address_space.c', 'grants.c', 'locate.c', 'module.c', 'profile_sink.c', 'profile_stream.c',
    'rescue.c', 'stack_copy.c', 'stack_table.c', 'tracker.c', 'walk.c',
    dependencies: stacks_dependencies))
