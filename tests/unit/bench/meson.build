unit_tests += {'bench': {
  'sources': files('interval_test.c', 'perf_output_test.c', 'results_test.c', 'top_test.c', 'intake_test.c'),
  'c_args': ['-DSONDED="@0@"'.format(sonded.full_path())],
  'depends': [sonded],
  # Criterion finds its tests in sections that nothing refers to.
  'dependencies': [bench_report, top, declare_dependency(link_args: '-Wl,--no-gc-sections')],
}}
