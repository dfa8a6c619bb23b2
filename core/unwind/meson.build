unwind_sources = files('arch.c', 'attempt.c', 'cfi_index.c', 'cfi_program.c',
  'cfi_scan.c', 'code.c', 'expression.c', 'flow.c', 'go_rules.c', 'inflater.c', 'link.c', 'path.c',
  'records.c', 'row.c', 'search.c', 'rule_cache.c', 'slow_step.c', 'stack.c', 'table.c', 'unwind.c', 'unwinder.c')
unwind_cpu_sources = {
  'aarch64': files('aarch64.c', 'aarch64_decode.c', 'aarch64_flow.c'),
  'x86_64': files('x86_64.c', 'x86_64_decode.c', 'x86_64_flow.c'),
}
unwind_cpu = host_machine.cpu_family()
unwind = declare_dependency(
  dependencies: [elf, zlib, zstd],
  link_with: static_library('unwinder', unwind_sources, unwind_cpu_sources[unwind_cpu],
    dependencies: [elf, zlib, zstd]))
