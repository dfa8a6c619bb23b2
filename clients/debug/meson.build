debugger_dependencies = [capture]
target_cpu_sources = files('aarch64_registers.c', 'registers.c', 'target_cpus.c',
  'x86_64_registers.c')
debugger = declare_dependency(
  dependencies: debugger_dependencies,
  link_with: static_library('debugger',
    'backtrace.c', 'choice.c', 'debugger.c', 'line_editor.c', 'location.c', 'modules.c', 'places.c',
    'profiling.c', 'prompt.c', 'prompt_breakpoints.c', 'prompt_commands.c', 'prompt_data.c',
    'prompt_run.c', 'scalar.c',
    'scoped_name.c', 'snapshot.c', 'variable_search.c', 'variables.c', target_cpu_sources,
    dependencies: debugger_dependencies))
sonde_dependencies += debugger
