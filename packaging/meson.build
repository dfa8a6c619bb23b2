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
      'nanopb_flags': ' '.join(nanopb_flags).replace(meson.get_external_property('sys_root', '//'), ''),
      'version': meson.project_version(),
    })
endforeach

# Only `./dev package` links these. They are here for the compiler's warnings and for clang-tidy.
if get_option('tests')
  static_library('packaging-extras', 'musl/glibc.c', 'launcher.c', dependencies: process)
endif

# The manual pages and the completions come from the programs' --help, so a cross build needs qemu.
manual = []
emulator = []
if meson.is_cross_build()
  emulator = [find_program('qemu-' + host_machine.cpu_family(), required: false),
    '-L', meson.get_external_property('sys_root', '/')]
endif
if emulator.length() == 0 or emulator[0].found()
  data = get_option('datadir')
  manual = custom_target('manual',
    output: ['man1', 'man8', 'sonde', '_sonde', 'sonde.fish'],
    command: [find_program('manual/generate.py'), '@OUTDIR@', meson.project_build_root(), emulator],
    depends: [sonde, sonded, sonde_http, sonde_epc],
    depend_files: files('manual/completions.py', 'manual/help_text.py', 'manual/pages.py',
      'manual/sonde.bash.in'),
    install: true,
    install_dir: [get_option('mandir'), get_option('mandir'), data / 'bash-completion/completions',
      data / 'zsh/site-functions', data / 'fish/vendor_completions.d'])
endif
