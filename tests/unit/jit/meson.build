unit_tests += {'jit': {
  'sources': files('eh_frame_test.c', 'placement_test.c',
    '../../../backends/jit/executor/eh_frame.c'),
  'dependencies': jit_tools,
}}
