unit_tests += {'perftool': {'sources': files('confine_test.c'), 'dependencies': process}}
