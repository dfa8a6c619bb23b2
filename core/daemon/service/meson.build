# Not in libdir, which may be lib/x86_64-linux-gnu: systemd looks in lib.
unit_folder = 'lib' / 'systemd' / 'system'

program = (get_option('prefix') / get_option('bindir') / 'sonded').replace('%', '%%')
configure_file(
  input: 'sonded.service.in',
  output: 'sonded.service',
  configuration: {'sonded': program.contains(' ') ? '"' + program + '"' : program},
  install_dir: unit_folder)
install_data('sonded.socket', install_dir: unit_folder)

# Examples to copy. Nothing is written to /etc, so an upgrade never replaces a machine's own file.
install_data('daemonset.yaml', 'seccomp.json', 'sonded.conf',
  install_dir: get_option('datadir') / 'sonde')
