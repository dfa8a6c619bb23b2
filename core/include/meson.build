fs = import('fs')
install_headers('sonde/backend.h', subdir: 'sonde')

# The file finds its prefix from its own place, so an installed tree can be moved. Meson makes these
# two folders relative unless they are outside the prefix.
pkgconfig_folder = get_option('datadir') / 'pkgconfig'
pkgconfig_prefix = '${pcfiledir}'
foreach step : pkgconfig_folder.split('/')
  pkgconfig_prefix += '/..'
endforeach

configure_file(
  input: 'sonde-backend.pc.in',
  output: 'sonde-backend.pc',
  configuration: {
    'prefix': fs.is_absolute(pkgconfig_folder) ? get_option('prefix') : pkgconfig_prefix,
    'includedir': '${prefix}' / get_option('includedir'),
    'version': meson.project_version(),
  },
  install_dir: pkgconfig_folder)
