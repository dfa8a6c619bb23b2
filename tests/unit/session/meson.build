unit_tests += {'session': {'sources': files('rig.c', 'session_test.c'), 'dependencies': session}}
