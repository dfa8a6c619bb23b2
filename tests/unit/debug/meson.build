unit_tests += {'debug': {
  'sources': files('packet_test.c', 'values_test.c'),
  'dependencies': gdb_bridge,
}}
