unit_tests += {'stacks': {
  'sources': files('address_space_test.c', 'kernel_symbols_test.c', 'rings_test.c'),
  'dependencies': [stacks, sampler, capture],
}}
