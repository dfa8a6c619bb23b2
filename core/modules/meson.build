modules_dependencies = [proto, budget, loop, process, helper, stream, elf, unwind]
modules = declare_dependency(
  dependencies: modules_dependencies,
  link_with: static_library('modules',
    'grants.c', 'locate.c', 'module.c', 'rescue.c',
    dependencies: modules_dependencies))
