harnesses += {'config': {'sources': files('config_fuzz.c') + config_sources, 'dependencies': [process, helper]}}
