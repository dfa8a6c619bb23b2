unit_tests += {'recorder': {
  'sources': files('budget_test.c', 'labels_test.c', 'moment_test.c'),
  'dependencies': [recorder_client, sampler],
}}
