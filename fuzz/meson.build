# Each folder adds {name: {'sources': ..., 'dependencies': ...}}; its corpus is corpus/NAME.
harnesses = {}
subdir('formats')
subdir('symbols')
subdir('unwind')
foreach name : ['session', 'stacks', 'trace', 'debug', 'jit']
  if fs.exists(name / 'meson.build')
    subdir(name)
  endif
endforeach

foreach name, harness : harnesses
  program = executable('fuzz-' + name, harness['sources'],
    dependencies: harness['dependencies'], link_args: '-fsanitize=fuzzer')
  test('corpus-' + name, program, timeout: 300,
    args: ['-runs=0', meson.current_source_dir() / 'corpus' / name])
endforeach
