formats_dependencies = [base, zlib, dependency('json-c'), cc.find_library('m')]
formats = declare_dependency(
  dependencies: formats_dependencies,
  link_with: static_library('formats',
    'call_tree.c', 'folded_write.c', 'listing.c', 'output.c', 'output_file.c', 'profile.c',
    'ranking.c',
    dependencies: formats_dependencies))
