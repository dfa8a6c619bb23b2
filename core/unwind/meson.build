unwind = declare_dependency(
  dependencies: [elf, zlib],
  link_with: static_library('unwinder',
    'cfi_entry.c', 'cfi_index.c', 'cfi_program.c', 'cfi_scan.c', 'code.c', 'expression.c',
    'go_table.c', 'inflater.c', 'row.c', 'rule_cache.c', 'table.c', 'unwind.c', 'unwinder.c',
    'x86_64.c', 'x86_64_decode.c', 'x86_64_flow.c',
    dependencies: [elf, zlib]))
