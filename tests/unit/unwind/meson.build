unit_tests += {'unwind': {
  'sources': files('decode_test.c', 'elf_test.c', 'program.c', 'rules_test.c', 'stepper.c',
    'stepping_test.c', 'tiny_module.c'),
  'c_args': '-DFIXTURES="@0@"'.format(meson.project_source_root() / 'tests/fixtures/unwind'),
  'dependencies': unwind,
}}
