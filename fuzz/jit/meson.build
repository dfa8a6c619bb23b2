harnesses += {
  'jit-eh-frame': {
    'sources': files('eh_frame.c', '../../backends/jit/executor/eh_frame.c',
      '../../clients/bridges/llvm/padding.c'),
    'dependencies': base,
  },
  'jit-linker': {'sources': [files('linker.c'), llvm_bridge_sources], 'dependencies': proto},
  'jit-objects': {'sources': files('objects.c'), 'dependencies': jit_tools},
  'jit-relay': {'sources': [files('relay.c'), jit_relay_sources], 'dependencies': [proto, stream]},
}
