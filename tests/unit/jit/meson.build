unit_tests += {'jit': {
  'sources': files('eh_frame_test.c', 'padding_test.c', 'placement_test.c', 'session_test.c',
    '../../../backends/jit/executor/eh_frame.c'),
  'c_args': ['-DSONDED="@0@"'.format(sonded.full_path())],
  'depends': [sonded],
  # Criterion finds its tests in sections that nothing refers to.
  'dependencies': [llvm_bridge, declare_dependency(link_args: '-Wl,--no-gc-sections')],
}}
