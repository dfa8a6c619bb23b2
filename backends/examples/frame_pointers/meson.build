project('sonde-frame-pointers', 'c',
  license: 'Apache-2.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized'])

shared_module('frame_pointers', 'frame_pointers.c',
  name_prefix: '',
  c_args: '-Wno-missing-field-initializers',
  dependencies: dependency('sonde-backend'),
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: get_option('libdir') / 'sonde')
