project('sonde-pressure', 'c',
  license: 'Apache-2.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'])

schema = custom_target(
  input: 'pressure.proto',
  output: ['pressure.pb.c', 'pressure.pb.h'],
  command: [find_program('nanopb_generator.py', 'nanopb_generator'), '--quiet',
            '-I', meson.current_source_dir(), '-D', '@OUTDIR@', meson.current_source_dir() / 'pressure.proto'])

# Only what the source marks is exported, and nothing of the static nanopb library.
shared_module('pressure', 'pressure.c', schema,
  name_prefix: '',
  dependencies: dependency('sonde-backend'),
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--exclude-libs,ALL',
  install: true,
  install_dir: get_option('libdir') / 'sonde')
