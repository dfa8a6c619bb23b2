harnesses += {
  'demangle': {'sources': files('demangle_fuzz.c'), 'dependencies': symbols},
  'module-names': {'sources': files('module_names_fuzz.c'), 'dependencies': symbols},
  'perf-map': {'sources': files('perf_map_fuzz.c'), 'dependencies': symbols},
}
