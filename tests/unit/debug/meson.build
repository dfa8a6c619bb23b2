unit_tests += {'debug': {
  'sources': files('aarch64_code_test.c', 'packet_test.c', 'values_test.c',
    '../../../backends/debug/aarch64_code.c'),
  'dependencies': gdb_bridge,
}}
