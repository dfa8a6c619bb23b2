# Not every distribution keeps libiberty's headers in a folder of their own.
libiberty_header = cc.has_header('libiberty/demangle.h') ? 'libiberty/demangle.h' : 'demangle.h'
symbols_dependencies = [
  base,
  elf,
  cc.find_library('iberty', has_headers: libiberty_header),
  dependency('libdeflate'),
  dependency('libdw'),
  dependency('libelf'),
  dependency('liblzma'),
  dependency('dl'),
  zlib,
  zstd,
]

kernel_lookup_skeleton = custom_target(
  input: custom_target(input: 'kernel_lookup.bpf.c', output: 'kernel_lookup.bpf.o',
    depfile: 'kernel_lookup.bpf.d', command: bpf_compile),
  output: 'kernel_lookup.skeleton.inc', capture: true, command: [bpf_generate, 'naming'])

symbols = declare_dependency(
  dependencies: symbols_dependencies,
  link_with: static_library('symbols',
    'blob.c', 'cache.c', 'debug_info.c', 'debug_section.c', 'debuginfod.c', 'demangle.c', 'dwarf_file.c',
    'dwarf_names.c', 'elf_image.c', 'file_bytes.c', 'function_ranges.c', 'go_names.c',
    'lazy_section.c', 'module_files.c', 'module_names.c', 'overloads.c', 'perf_map.c', 'split_dwarf.c',
    'range_index.c', 'stubs.c',
    'symbol_table.c', 'kernel_cache.c', 'kernel_symbols.c', 'kernel_lookup.c',
    kernel_lookup_skeleton,
    # Without it, libiberty's header declares a basename that conflicts with glibc's.
    c_args: ['-DHAVE_DECL_BASENAME=1', '-DLIBIBERTY_HEADER="@0@"'.format(libiberty_header)],
    dependencies: symbols_dependencies))
