budget = declare_dependency(
  dependencies: base,
  link_with: static_library('budget', 'cpu_budget.c', 'memory_budget.c', dependencies: base))
