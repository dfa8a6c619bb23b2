unit_tests += {'formats': {
  'sources': files('example.c', 'fold_test.c', 'folded_test.c', 'input_test.c', 'listing_test.c',
    'output_file_test.c', 'profile_test.c', 'stream_file_test.c', 'timeline_test.c', 'waits_test.c'),
  'dependencies': formats,
}}
