harnesses += {'perf-records': {'sources': files('perf_records.c'), 'dependencies': sampler}}
