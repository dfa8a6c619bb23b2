harnesses += {'frames': {'sources': files('frames.c'), 'dependencies': proto}}
