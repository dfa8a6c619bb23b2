# The debug information gives the types. With the sources out of its reach it holds none of their text.
bpf_compile = [find_program('clang', native: true), '-target', 'bpf', '-mcpu=v3', '-O2', '-g',
  '-ffreestanding', '-fno-stack-protector', '-fdebug-compilation-dir=/nonexistent',
  '-fdebug-prefix-map=' + meson.project_source_root() + '=', '-Wall',
  get_option('werror') ? ['-Werror'] : [], '-D__TARGET_ARCH_' + host_machine.cpu_family(),
  '-I', meson.project_source_root() / 'core', '-I', meson.project_source_root(),
  '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@']
# Takes the skeleton's name.
bpf_generate = [find_program('skeleton.py'),
  find_program('bpftool', '/usr/sbin/bpftool', native: true), find_program('zstd', native: true),
  '@INPUT@']

ebpf = declare_dependency(
  dependencies: process,
  link_with: static_library('ebpf', 'system.c', dependencies: process))
