unit_tests += {'debug': {
  'sources': files('packet_test.c', 'values_test.c'),
  # Nothing refers to the sections in which Criterion lists its tests.
  'dependencies': [gdb_bridge, declare_dependency(link_args: '-Wl,--no-gc-sections')],
}}
