unit_tests += {'unwind': {
  'sources': files('elf_test.c', 'pieces_test.c', 'program.c', 'rules_test.c', 'stepper.c', 'stepping_test.c',
    'tiny_module.c', unwind_cpu + '_stepper.c', unwind_cpu + '_test.c'),
  'c_args': '-DFIXTURES="@0@"'.format(meson.project_source_root() / 'tests/fixtures/unwind'),
  'dependencies': unwind,
}}
