elf = declare_dependency(
  dependencies: base,
  link_with: static_library('elf-file', 'block_cache.c', 'elf_file.c',
    dependencies: base))
