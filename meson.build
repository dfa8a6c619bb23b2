project('sonde', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>= 1.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized', 'b_pie=true'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-DSONDE_VERSION="@0@"'.format(meson.project_version()),
  '-DSONDE_ARCHITECTURE="@0@"'.format(host_machine.cpu_family()),
  '-Wshadow', '-Wconversion', '-Wformat=2', '-Wundef', '-Wvla', '-Wwrite-strings',
  '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wimplicit-fallthrough',
  '-Wno-missing-field-initializers',
  '-fstack-protector-strong', '-ffunction-sections', '-fdata-sections',
  cc.get_supported_arguments('-Wno-format-truncation'),
  language: 'c')
add_project_link_arguments('-Wl,--gc-sections', '-Wl,-z,relro,-z,now', language: 'c')
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
endif

includes = include_directories('.', 'core', 'core/include', 'clients')
zlib = dependency('zlib')

subdir('core/base')
subdir('proto')
subdir('core/budget')
subdir('core/loop')
subdir('core/session')
subdir('core/elf')
subdir('core/unwind')
subdir('core/process')
subdir('core/stream')
subdir('core/stacks')
subdir('backends')
subdir('core/daemon')
subdir('core/include')
subdir('clients/formats')
subdir('clients/symbols')
subdir('clients/lib')
subdir('clients/capture')
subdir('clients/cli')
subdir('clients/top')
subdir('clients/recorder')
subdir('clients/bench')
subdir('clients/check')
subdir('clients/trace')
subdir('clients/debug')
subdir('clients/jit')
subdir('clients/bridges/gdb')
subdir('clients/bridges/http')
subdir('clients/bridges/llvm')

# Side by side, as when installed: the client looks for its private agent next to itself.
sonded = executable('sonded', sonded_sources, dependencies: [session, stacks, backends], install: true)
sonde = executable('sonde', sonde_sources, dependencies: sonde_dependencies, install: true)
executable('sonde-http', sonde_http_sources, dependencies: http_bridge, install: true)
sonde_executor = executable('sonde-executor', kwargs: jit_executor, install: true)
executable('sonde-epc', sonde_epc_sources, dependencies: llvm_bridge, install: true)
executable('jit-lazy-example', jit_example_sources, dependencies: libsonde_jit)

if get_option('tests')
  subdir('tests')
  # The agent's own objects, with an allocator that tests can make fail.
  executable('sonded-faulty', 'tests/fixtures/faults/allocator.c', c_args: '-fno-builtin',
    objects: sonded.extract_all_objects(recursive: false), dependencies: [session, stacks, backends])
endif
if get_option('fuzz')
  subdir('fuzz')
endif
