base = declare_dependency(
  include_directories: includes,
  link_with: static_library('base',
    'array.c', 'bpf_retype.c', 'buffer.c', 'child.c', 'error.c', 'file.c', 'hash.c', 'interner.c',
    'log.c', 'maps.c', 'quantity.c', 'sibling.c', 'table.c', 'text.c',
    include_directories: includes))
