unit_tests += {'bpf': {'sources': files('system_test.c'), 'dependencies': sampler}}
