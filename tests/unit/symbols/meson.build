unit_tests += {'symbols': {
  'sources': files('demangle_test.c', 'dwarf_test.c', 'files_test.c', 'perf_map_test.c',
                   'range_index_test.c', 'tables_test.c', 'workshop.c'),
  'c_args': '-DFIXTURES="@0@"'.format(meson.project_source_root() / 'tests/fixtures/symbols'),
  'dependencies': symbols,
}}
