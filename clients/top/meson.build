top = declare_dependency(
  dependencies: capture,
  link_with: static_library('top', 'table.c', 'terminal.c', 'intake.c', 'window.c',
    dependencies: capture))
sonde_dependencies += top
