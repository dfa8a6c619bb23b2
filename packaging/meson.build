# What an installation has besides programs, libraries and units.
fs = import('fs')

foreach name : schemas
  install_data('../proto' / name + '.proto', install_dir: get_option('includedir') / 'sonde/proto')
endforeach

# Each file finds its prefix from its own place, so an installed tree can be moved. Meson makes the
# folders relative unless they are outside the prefix.
foreach name, parent : {'sonde': get_option('libdir'), 'sonde-backend': get_option('datadir')}
  folder = parent / 'pkgconfig'
  prefix = '${pcfiledir}'
  foreach step : folder.split('/')
    prefix += '/..'
  endforeach
  configure_file(input: name + '.pc.in', output: name + '.pc', install_dir: folder,
    configuration: {
      'prefix': fs.is_absolute(folder) ? get_option('prefix') : prefix,
      'includedir': '${prefix}' / get_option('includedir'),
      'libdir': '${prefix}' / get_option('libdir'),
      'version': meson.project_version(),
    })
endforeach
