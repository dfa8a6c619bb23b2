unit_tests += {'profile': {
  'sources': files('address_space_test.c', 'kernel_symbols_test.c', 'rings_test.c', 'throttle_test.c'),
  'dependencies': [profile, sampler, capture],
}}
