unwind_cpu = host_machine.cpu_family()
unwind = declare_dependency(
  dependencies: [elf, zlib],
  link_with: static_library('unwinder',
    'attempt.c', 'cfi_entry.c', 'cfi_index.c', 'cfi_program.c', 'cfi_scan.c', 'code.c',
    'expression.c', 'flow.c', 'go_table.c', 'inflater.c', 'link.c', 'path.c', 'row.c',
    'rule_cache.c', 'slow_step.c', 'table.c', 'unwind.c', 'unwinder.c',
    unwind_cpu + '.c', unwind_cpu + '_decode.c', unwind_cpu + '_flow.c',
    dependencies: [elf, zlib]))
