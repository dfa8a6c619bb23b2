unit_tests += {'jit': {
  'sources': files('eh_frame_test.c', 'placement_test.c',
    '../../../backends/jit/executor/eh_frame.c'),
  # Criterion finds its tests in sections that nothing refers to.
  'dependencies': [jit_tools, declare_dependency(link_args: '-Wl,--no-gc-sections')],
}}
