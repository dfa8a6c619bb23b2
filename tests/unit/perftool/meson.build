unit_tests += {
  'perftool': {'sources': files('confine_test.c', 'request_test.c'), 'dependencies': perftool},
}
