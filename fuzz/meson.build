# Each folder adds {name: {'sources': ..., 'dependencies': ...}}; its corpus is corpus/NAME.
harnesses = {}
subdir('client')
subdir('config')
subdir('debug')
subdir('formats')
subdir('http')
subdir('jit')
subdir('process')
subdir('proto')
subdir('protocol')
subdir('recorder')
subdir('runtimes')
subdir('sampler')
subdir('session')
subdir('symbols')
subdir('trace')
subdir('unwind')

fuzz_input = static_library('fuzz-input', 'input.c', dependencies: base)
fuzz_script = find_program('run')

foreach name, harness : harnesses
  program = executable('fuzz-' + name, harness['sources'], dependencies: harness['dependencies'],
    link_with: fuzz_input, link_args: '-fsanitize=fuzzer')
  test('fuzz-' + name, fuzz_script, args: ['check', program], suite: 'fuzz', timeout: 300,
    priority: name == 'protocol' ? 2 : 0) # the longest starts first
endforeach
