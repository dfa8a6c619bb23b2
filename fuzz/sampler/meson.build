harnesses += {'perf-records': {'sources': files('perf_records.c'), 'dependencies': sampler}}
harnesses += {'bpf-records': {'sources': files('bpf_records.c'), 'dependencies': sampler}}
