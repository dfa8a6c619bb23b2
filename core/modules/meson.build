modules_dependencies = [proto, budget, loop, process, helper, stream, elf, unwind]
modules = declare_dependency(
  dependencies: modules_dependencies,
  link_with: static_library('modules',
    'grants.c', 'identity.c', 'inspect.c', 'loaded.c', 'locate.c', 'mapped.c', 'module.c',
    'module_file.c', 'perf_map.c', 'rescue.c',
    dependencies: modules_dependencies))
