nanopb = cc.find_library('protobuf-nanopb', has_headers: 'pb.h', header_args: nanopb_flags)
nanopb_generator = find_program('nanopb_generator.py', 'nanopb_generator')

schemas = [
  'agent',
  'debug',
  'driver',
  'gator',
  'heap',
  'interrupter',
  'jit',
  'launcher',
  'perftool',
  'probe',
  'profile',
  'recorder',
  'session',
  'symbols',
  'target',
  'trace',
]

schema_files = []
foreach name : schemas
  schema_files += files(name + '.proto', name + '.options')
endforeach

schema_sources = []
schema_headers = []
foreach name : schemas
  generated = custom_target(name + '.pb',
    input: name + '.proto',
    output: [name + '.pb.c', name + '.pb.h'],
    depend_files: schema_files,
    command: [nanopb_generator, '--quiet', '--error-on-unmatched',
              '-I', meson.project_source_root(), '-D', meson.project_build_root(),
              meson.current_source_dir() / name + '.proto'])
  schema_sources += generated[0]
  schema_headers += generated[1]
endforeach

proto = declare_dependency(
  sources: schema_headers,
  dependencies: [base, nanopb],
  link_with: static_library('proto',
    'address.c', 'frame.c', 'record.c', 'rights.c', schema_sources, schema_headers,
    dependencies: [base, nanopb]))
