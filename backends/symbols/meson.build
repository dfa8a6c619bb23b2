symbols_backend = declare_dependency(
  dependencies: profile,
  link_with: static_library('symbols-backend', 'symbols.c', dependencies: profile))
backends += symbols_backend
