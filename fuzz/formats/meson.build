harnesses += {'profile': {'sources': files('profile_fuzzer.c'), 'dependencies': formats}}
