unit_tests += {'jit': {
  'sources': files('arch_test.c', 'eh_frame_test.c', 'padding_test.c', 'placement_test.c',
    'session_test.c', '../../../backends/jit/executor/eh_frame.c',
    '../../../backends/jit/executor' / host_machine.cpu_family() + '.c'),
  'c_args': ['-DSONDED="@0@"'.format(sonded.full_path())],
  'depends': [sonded, sonde_executor],
  'dependencies': llvm_bridge,
}}
