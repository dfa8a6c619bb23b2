harnesses += {'jit': {
  'sources': [llvm_bridge_sources, jit_relay_sources, files(
    'eh_frame.c', 'jit.c', 'linker.c', 'objects.c', 'relay.c',
    '../../backends/jit/executor/eh_frame.c')],
  'dependencies': [jit_tools, stream],
}}
