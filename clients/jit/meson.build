libsonde_jit = declare_dependency(
  dependencies: libsonde,
  link_with: static_library('sonde-jit', 'jit.c', 'requests.c',
    implicit_include_directories: false, dependencies: libsonde))
jit_example_sources = files('lazy_example.c')

jit_tools = declare_dependency(
  dependencies: [libsonde_jit, capture],
  link_with: static_library('jit-tools',
    'constructors.c', 'objects.c', 'placement.c', 'profiling.c', 'report.c',
    implicit_include_directories: false, dependencies: [libsonde_jit, capture]))
