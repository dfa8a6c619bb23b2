# Each folder adds {name: {'sources': ..., 'dependencies': ...}}; its corpus is corpus/NAME.
harnesses = {}
subdir('config')
subdir('debug')
subdir('formats')
subdir('jit')
subdir('session')
subdir('symbols')
subdir('trace')
subdir('unwind')

foreach name, harness : harnesses
  program = executable('fuzz-' + name, harness['sources'],
    dependencies: harness['dependencies'], link_args: '-fsanitize=fuzzer')
  test('corpus-' + name, program, timeout: 300,
    args: ['-runs=0', meson.current_source_dir() / 'corpus' / name])
endforeach
