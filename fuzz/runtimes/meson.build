harnesses += {'runtimes': {'sources': files('runtimes.c'), 'dependencies': runtimes}}
