unit_tests += {'base': {'sources': files('base_test.c'), 'dependencies': base}}
