debugger_dependencies = [capture]
debugger = declare_dependency(
  dependencies: debugger_dependencies,
  link_with: static_library('debugger',
    'backtrace.c', 'choice.c', 'debugger.c', 'line_editor.c', 'location.c', 'modules.c', 'places.c',
    'profiling.c', 'prompt.c', 'prompt_breakpoints.c', 'prompt_data.c', 'prompt_run.c', 'scalar.c',
    'scoped_name.c', 'variable_search.c', 'variables.c', 'x86_64_registers.c',
    dependencies: debugger_dependencies))
sonde_dependencies += debugger
