unwind = declare_dependency(
  dependencies: [elf, zlib],
  link_with: static_library('unwinder',
    'cfi_entry.c', 'cfi_index.c', 'cfi_program.c', 'expression.c', 'row.c', 'rule_cache.c',
    'table.c', 'unwind.c', 'x86_64.c',
    implicit_include_directories: false, dependencies: [elf, zlib]))
