jit_library = static_library('sonde-jit', 'jit.c', 'public.c', 'requests.c', dependencies: libsonde)
libsonde_jit = declare_dependency(dependencies: libsonde, link_with: jit_library)

jit_tools = declare_dependency(
  dependencies: [libsonde_jit, capture],
  link_with: static_library('jit-tools',
    'constructors.c', 'object_file.c', 'objects.c', 'placement.c', 'profiling.c', 'report.c',
    'small_got.c',
    dependencies: [libsonde_jit, capture]))
