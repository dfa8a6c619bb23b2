symbols_backend = declare_dependency(
  dependencies: stacks,
  link_with: static_library('symbols-backend', 'symbols.c', dependencies: stacks))
backends += symbols_backend
