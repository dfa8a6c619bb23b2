unit_tests += {
  'perftool': {'sources': files('confine_test.c', 'request_test.c'), 'dependencies': perftool},
}

# The examples have builds of their own. This only tells clang-tidy and editors how to read them.
example = meson.project_source_root() / 'backends/examples/pressure'
example_schema = custom_target(
  input: example / 'pressure.proto',
  output: ['pressure.pb.c', 'pressure.pb.h'],
  command: [nanopb_generator, '--quiet', '-I', example, '-D', '@OUTDIR@', example / 'pressure.proto'],
  build_by_default: true)
static_library('example', example / 'pressure.c', example_schema[1],
  example / '../frame_pointers/frame_pointers.c',
  include_directories: includes, build_by_default: false)
