unit_tests += {'probe': {'sources': files('latency_test.c'), 'dependencies': [probe, latency_client]}}
executable('probe-shapes', 'shapes.c', dependencies: probe)
