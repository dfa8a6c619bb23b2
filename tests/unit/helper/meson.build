unit_tests += {'helper': {'sources': files('call_test.c'), 'dependencies': helper}}
