harnesses += {
  'call-frames': {'sources': files('call_frames.c', 'module.c'), 'dependencies': unwind},
  'function-shape': {'sources': files('function_shape.c', 'module.c'), 'dependencies': probe},
  'stack-walk': {'sources': files('walk.c', 'module.c'), 'dependencies': unwind},
  'stack-walk-arm': {
    'sources': [files('walk.c', 'module.c'), unwind_sources, unwind_cpu_sources['aarch64']],
    'dependencies': [elf, zlib, zstd, declare_dependency(compile_args: '-DUNWIND_FOR_AARCH64')],
  },
}
