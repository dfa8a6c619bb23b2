elf = declare_dependency(
  dependencies: base,
  link_with: static_library('elf-file', 'block_cache.c', 'cfi_entry.c', 'debug_section.c',
    'elf_file.c', 'go_table.c', 'source.c', 'symbols.c',
    dependencies: base))
